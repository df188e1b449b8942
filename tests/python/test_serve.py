"""What `serve` answers, through OpenAI's client and lm-evaluation-harness."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from launchers import mpirun
from program import SHIM, write_rows
from safetensors.torch import load_file, save_file
from serving import CHAT, COMPLETIONS, serve
from tiny import FLOAT, edit_weights, load, make_model, some_tokens, their_greedy, their_logits
from transformers import AutoTokenizer

# The client calls the completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = [{"role": "user", "content": "Say hello in Chinese, 请."}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}<|im_start|>"
)


@pytest.fixture(scope="module")
def real(smollm2):
    with serve(smollm2, *FLOAT, "--context", 256, "--served-model-name", "smol") as served:
        yield served


@pytest.fixture(scope="module")
def upstream(smollm2):
    return load(smollm2), AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture(scope="module")
def tiny(llama):
    with serve(llama, *FLOAT) as served:
        yield served


def test_a_chat_has_transformers_answer_whole_or_streamed(real, upstream):
    model, tokenizer = upstream
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answer = their_greedy(model, prompt, 20)
    scores = their_logits(model, prompt + answer)[len(prompt) - 1 : -1].log_softmax(-1)
    ask = {"model": "smol", "messages": QUESTION, "max_tokens": 20, "temperature": 0}
    chat = real.client().chat.completions

    whole = chat.create(**ask, logprobs=True, top_logprobs=3)
    choice = whole.choices[0]
    assert choice.message.content == tokenizer.decode(answer, skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(answer))
    tops = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    scores = scores[torch.tensor(answer) != tokenizer.eos_token_id]
    torch.testing.assert_close(torch.tensor(tops), scores.topk(3).values, atol=1e-3, rtol=0)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content

    with chat.stream(**ask, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.current_completion_snapshot
    assert len(pieces) > 3 and "".join(pieces) == choice.message.content
    assert streamed.choices[0].finish_reason == choice.finish_reason
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_a_completion_echoes_stops_and_samples_by_its_seed(real, upstream):
    model, tokenizer = upstream
    create = real.client().completions.create
    ask = {"model": "smol", "prompt": "One, two, three,", "max_tokens": 8}
    text = tokenizer.decode(their_greedy(model, tokenizer(ask["prompt"]).input_ids, 8))
    assert create(**ask, echo=True).choices[0].text == ask["prompt"] + text
    assert "".join(chunk.choices[0].text for chunk in create(**ask, stream=True)) == text
    stopped = create(**ask, stop=[text[7:10]]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[7:10])], "stop")

    first, again = (
        [c.text for c in create(**ask, temperature=2, seed=5, n=3).choices] for _ in "ab"
    )
    assert first == again and len(set(first)) == 3


def test_what_clients_send_is_understood(real):
    def shown(*messages):
        return real.ask("/tokenize", {"messages": [*messages, *QUESTION]})["tokens"]

    system = shown({"role": "system", "content": "Hm"})
    for role in ("developer", "Developer", "System"):
        assert shown({"role": role, "content": "Hm"}) == system
    assert shown({"role": "assistant", "content": None}) == shown(
        {"role": "assistant", "content": ""}
    )
    assert real.tokens("Hi", 3, stop="<|im_start|>", logit_bias={"1": 100}) == [1]
    assert real.tokens("Hi", 1, logprobs=False, n=2, best_of=2)
    ended = real.ask(CHAT, {"messages": QUESTION, "logprobs": True, "logit_bias": {"2": 100}})
    assert ended["choices"][0]["logprobs"]["content"] == []
    assert "template" in real.refusal(CHAT, {"messages": QUESTION, "tools": TOOLS})
    book = "Once more. " * 150_000
    assert "more tokens than" in real.refusal(COMPLETIONS, {"prompt": book})
    assert "more tokens than" in real.refusal(
        CHAT, {"messages": [{"role": "user", "content": book}]}
    )


def test_the_small_routes(real, upstream):
    tokenizer = upstream[1]
    assert [model.id for model in real.client().models.list()] == ["smol"]
    assert real.ask("/health") == {"status": "ok"}
    tokens = real.ask("/tokenize", {"prompt": "Grüße, 世界"})["tokens"]
    assert tokens == tokenizer("Grüße, 世界").input_ids
    assert real.ask("/detokenize", {"tokens": tokens})["prompt"] == "Grüße, 世界"
    before = real.metric("generated_tokens_total")
    real.tokens("Hi", 3, ignore_eos=True)
    assert real.metric("generated_tokens_total") == before + 3
    assert real.metric("request_seconds_count") > 0


def test_the_evaluation_harness_scores_as_with_transformers(real, smollm2, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    rows = [
        {"q": "The capital of France is", "options": ["Paris", "a big dog"], "a": 0},
        {"q": "Two plus two equals", "options": ["seventeen", "four"], "a": 1},
        {"q": "Water freezes when it gets", "options": ["hot", "cold enough"], "a": 1},
    ]
    data = {
        "data_files": str(write_rows(tmp_path / "rows.jsonl", rows)),
        "cache_dir": str(tmp_path),
    }
    base = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "train"}
    base |= {"doc_to_text": "q", "doc_to_target": "a"}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "options"}
    write = {"task": "write", "output_type": "generate_until"}
    write["generation_kwargs"] = {"until": ["."], "max_gen_toks": 6, "do_sample": False}

    def answers(kind, **arguments):
        found = simple_evaluate(
            kind,
            arguments,
            [base | choose, base | write],
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_defaults=False),
        )["samples"]
        scores = [pair for sample in found["choose"] for pair in sample["filtered_resps"]]
        return *zip(*scores, strict=True), [sample["filtered_resps"] for sample in found["write"]]

    url = real.url + COMPLETIONS
    ours = answers("local-completions", model=str(smollm2), base_url=url, batch_size=4)
    theirs = answers("hf", pretrained=str(smollm2), dtype="float32")
    assert ours[0] == pytest.approx(theirs[0], abs=1e-3)
    assert ours[1:] == theirs[1:]


def test_prompts_are_scored_without_an_answer(tiny, llama):
    prompts = [[1, 5, 6], [1, 7], some_tokens(300)]
    for _ in range(2):  # The second time they are in the cache.
        body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
        for prompt, choice in zip(prompts, tiny.ask(COMPLETIONS, body)["choices"], strict=True):
            scores = their_logits(load(llama), prompt).log_softmax(-1)
            first, *rest = choice["logprobs"]["token_logprobs"]
            assert first is None and choice["logprobs"]["top_logprobs"][0] is None
            assert rest == pytest.approx(scores[range(len(rest)), prompt[1:]].tolist(), abs=1e-3)


def test_penalties_and_biases_follow_openais_formula(tiny, llama):
    model, tokens, counts = load(llama), [1, 5, 6], torch.zeros(256)
    for _ in range(24):
        logits = their_logits(model, tokens)[-1] + 0.4 * counts - 1.5 * (counts > 0)
        logits[9] += 3
        tokens.append(logits.argmax().item())
        counts[tokens[-1]] += 1
    more = {"frequency_penalty": -0.4, "presence_penalty": 1.5, "logit_bias": {"9": 3}}
    assert tiny.tokens(tokens[:3], 24, **more) == tokens[3:] != tiny.tokens(tokens[:3], 24)


def reciter(folder, smollm2, answer):
    """A model that says `answer` after <|im_start|>, each piece being a token of its own."""
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    pieces = [answer[at : at + 9] for at in range(0, len(answer), 9)]
    tokenizer.add_tokens(pieces)
    tokenizer.chat_template = WITH_TOOLS
    tokenizer.save_pretrained(folder)
    make_model(folder, vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=2)
    chain = [1, *tokenizer.convert_tokens_to_ids(pieces), 2]
    assert len(set(chain)) == len(chain)
    weights = {k: torch.zeros_like(v) for k, v in load_file(folder / "model.safetensors").items()}
    weights["model.norm.weight"] += 1
    for place, token in enumerate(chain[:-1]):
        weights["model.embed_tokens.weight"][token, place] = 1
        weights["lm_head.weight"][chain[place + 1], place] = 1
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("answer", "content"),
    [
        ('Well.\n<tool_call>\n{"name": "add", "arguments": {"a": "世"}}\n</tool_call>', "Well."),
        ('{"name": "add", "parameters": {"a": "世"}}', None),
    ],
    ids=["qwen", "llama"],
)
def test_tools_reach_the_template_and_their_calls_come_back(answer, content, smollm2, tmp_path):
    ask = {"model": "any", "messages": QUESTION, "tools": TOOLS}
    with serve(reciter(tmp_path, smollm2, answer)) as served:
        chat = served.client().chat.completions
        with chat.stream(**ask) as stream:
            streamed = stream.get_final_completion()
        for completion in (streamed, chat.create(**ask)):
            choice = completion.choices[0]
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", content)
            assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": "世"})
        assert chat.create(**ask, tool_choice="none").choices[0].message.content == answer

        result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
        ask["messages"] = [*QUESTION, choice.message.model_dump(), result]
        shown = served.ask("/detokenize", {"tokens": served.ask("/tokenize", ask)["tokens"]})
        said = QUESTION[0]["content"] + (content or "")
        assert shown["prompt"] == "add;" + said + '{"a": "世"}3<|im_start|>'
        assert served.ask(CHAT, ask)["choices"][0]["finish_reason"] == "tool_calls"


def ask_at_once(served, model, count=12):
    start = some_tokens(40)
    prompts = [start[: 5 * seed] + some_tokens(1 + seed, seed + 1) for seed in range(8)]
    with ThreadPoolExecutor(8) as clients:
        found = list(clients.map(lambda prompt: served.tokens(prompt, count), prompts))
    assert found == [their_greedy(model, prompt, count) for prompt in prompts]


SPLIT = ("--devices", "cpu:0,cpu:1", "--device-map", "balanced")
PLACEMENTS = {
    "fewer sequences than clients": (("--batch", 3), {}),
    "layer split": (SPLIT, {}),
    "disk": (("--max-memory", "cpu=600KiB", "--batch", 2), {}),
    "threads": (("--tp", 3), {}),
    "processes": (("--tp", 2), {"launcher": mpirun(2)}),
    "stages": (("--pp", 2), {"launcher": mpirun(2)}),
    "a GPU": (("--devices", "cuda:0"), {"env": SHIM}),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_clients_at_once_get_their_own_answers_in_every_placement(placement, llama):
    flags, options = PLACEMENTS[placement]
    with serve(llama, *FLOAT, "--context", 64, *flags, **options) as served:
        for _ in range(2):
            ask_at_once(served, load(llama))
        assert served.metric("cached_prompt_tokens_total") > 0


@pytest.mark.parametrize(
    "fault",
    ["kind=bitflip,from=cpu:0,to=cpu:1", "kind=miscompute,device=cpu:1", "kind=lost,device=cpu:0"],
)
def test_answers_outlast_a_fault(fault, llama):
    fault_env = {"SHARDFIT_FAULT": fault + ",after_tokens=20"}
    with serve(llama, *FLOAT, *SPLIT, env=fault_env) as served:
        ask_at_once(served, load(llama))
        assert served.metric("recoveries_total") > 0


def test_a_fault_without_a_recovery_is_told_to_the_client_and_ends_the_server(llama):
    fault_env = {"SHARDFIT_FAULT": "kind=lost,device=cpu:1,after_tokens=3"}
    with serve(llama, *SPLIT, "--strict", env=fault_env) as served:
        assert "cpu:1" in served.refusal(COMPLETIONS, {"prompt": [1, 2]}, 500)
        assert served.process.wait(30) == 4


def test_a_prefix_that_has_left_the_window_is_computed_again(tmp_path):
    folder = make_model(tmp_path, "mistral", sliding_window=8)
    first = some_tokens(40)
    with serve(folder, *FLOAT, "--batch", 1) as served:
        for prompt in (first, first[:20] + some_tokens(5, 1)):
            assert served.tokens(prompt, 8) == their_greedy(load(folder), prompt, 8)


@pytest.mark.parametrize("cause", ["a weight", "an overflow"])
def test_a_request_that_goes_nan_harms_no_other(cause, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")

    def poison(weights):
        # No other token has a first column, so only this one meets the huge weight.
        weights["model.embed_tokens.weight"][:, 0] = 0
        weights["model.embed_tokens.weight"][2, 0] = torch.nan if cause == "a weight" else 100
        weights["model.layers.0.input_layernorm.weight"][0] = 3e38
        weights["lm_head.weight"][2] = 0

    edit_weights(folder, poison)
    with serve(folder, *FLOAT) as served, ThreadPoolExecutor(2) as others:
        for turn in range(3):
            spoiled = {"prompt": [*some_tokens(20), 2, *some_tokens(20)]}
            nan = others.submit(served.refusal, COMPLETIONS, spoiled, 500)
            past = others.submit(served.refusal, COMPLETIONS, {"prompt": [1, 256]})
            ask_at_once(served, load(folder))
            assert "finite" in nan.result() and "256" in past.result()
            assert ("earlier input" in nan.result()) == (turn > 0)
        # The cause is known, so nothing is read or loaded again, and the other caches stay.
        kept = {"prompt": some_tokens(40, 9), "max_tokens": 1}
        served.ask(COMPLETIONS, kept)
        (folder / "model.safetensors").unlink()
        assert "finite" in served.refusal(COMPLETIONS, spoiled, 500)
        assert (
            served.ask(COMPLETIONS, kept)["usage"]["prompt_tokens_details"]["cached_tokens"] == 39
        )
        with pytest.raises(openai.APIError, match="finite"):
            list(served.client().completions.create(model="any", **spoiled, stream=True))
