"""`serve` under bad bodies, rude clients and load."""

import json
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
from program import run
from serving import CHAT, COMPLETIONS, serve
from tiny import FLOAT, load, make_model, some_tokens, their_greedy
from transformers import AutoTokenizer

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": [1, 2], "max_tokens": 60_000}
BAD = [
    (COMPLETIONS, {"prompt": [1], "temperature": -1}, "temperature"),
    (COMPLETIONS, {"prompt": [1], "top_p": "high"}, "top_p"),
    (COMPLETIONS, {"prompt": [1], "max_tokens": 1.5}, "max_tokens"),
    (COMPLETIONS, {"prompt": [1], "best_of": 3}, "best_of"),
    (COMPLETIONS, {"prompt": [1], "suffix": "end"}, "suffix"),
    (COMPLETIONS, {"prompt": [1], "logit_bias": {"256": 1}}, "logit_bias"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [1] * 600}, "context of 512"),
    (COMPLETIONS, {"prompt": [[1]] * 2049}, "2048"),
    (COMPLETIONS, {"prompt": [1] * (1 << 18)}, "131584 values"),
    (COMPLETIONS, {"prompt": [[1] * 99] * 999, "echo": True, "logprobs": 20}, "1048576"),
    (COMPLETIONS, {"prompt": "text"}, "tokenizer.json"),
    (COMPLETIONS, {}, "prompt"),
    (COMPLETIONS, [], "object"),
    (COMPLETIONS, b"", "the request"),
    (COMPLETIONS, b'{"prompt": "\xff"}', "the request"),
    (COMPLETIONS, b'{"prompt":' + b"[" * 5000, "128"),
    (CHAT, {"messages": HI * 10_001}, "10000"),
    (CHAT, {"messages": HI, "response_format": {"type": "json_object"}}, "response_format"),
    (CHAT, {"messages": HI, "tool_choice": "required"}, "tool_choice"),
    (CHAT, {"messages": [7]}, "messages"),
    ("/detokenize", {"tokens": [256]}, "256"),
]
OF_TINY = {"logit_bias", "tokenizer.json", "256"}  # For a model of 256 tokens and no tokenizer.


@pytest.fixture(scope="module")
def tiny(llama):
    with serve(llama, *FLOAT) as served:
        yield served


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wordy"), max_position_embeddings=65_536)


def test_a_bad_request_is_told_why_and_the_next_is_answered(tiny, llama):
    expected = their_greedy(load(llama), [1, 5], 4)
    for path, body, cause in BAD:
        assert cause in tiny.refusal(path, body), body
        assert tiny.tokens([1, 5], 4) == expected
    assert "/v2" in tiny.refusal("/v2", None, 404)
    assert "POST" in tiny.refusal(CHAT, None, 405)
    assert tiny.tokens([1, 5], 4, best_of=1, suffix=None, user="me", logit_bias={}) == expected


def test_a_body_of_many_null_parameters_is_answered(tiny):
    assert tiny.tokens([1], 1, **dict.fromkeys(map(str, range(100_000)))) == tiny.tokens([1], 1)


def test_a_body_past_the_limit_is_refused_unread(tiny):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    answer = tiny.exchange(head + b"Content-Length: 2105345\r\n\r\n")
    assert answer.startswith(b"HTTP/1.1 413") and b"2.0 MiB" in answer
    chunks = (b"100000\r\n" + b" " * (1 << 20) + b"\r\n") * 3
    assert b" 413 " in tiny.exchange(head + b"Transfer-Encoding: chunked\r\n\r\n" + chunks)
    assert b" 400 " in tiny.exchange(b"\x16\x03\x01 no HTTP\r\n\r\n")


def test_requests_follow_each_other_on_one_connection(tiny):
    health = b"GET /health HTTP/1.1\r\n"
    answers = tiny.exchange(health + b"\r\n" + health + b"Connection: close\r\n\r\n")
    assert answers.count(b'{"status":"ok"}') == 2


@pytest.mark.parametrize("by", ["flag", "variable"])
def test_a_key_guards_all_but_health_and_is_never_shown(by, llama):
    key = "s3cret-key"
    flags, env = (("--api-key", key), {}) if by == "flag" else ((), {"SHARDFIT_API_KEY": key})
    with serve(llama, *flags, env=env) as served:
        assert served.url.startswith("http://127.0.0.1:")
        for wrong in ("s3cret", key + "s"):
            with pytest.raises(openai.AuthenticationError) as refused:
                served.client(wrong).models.list()
            assert "s3cret" not in str(refused.value)
        served.refusal("/metrics", None, 401)
        served.refusal(COMPLETIONS, {"prompt": [1]}, 401)
        served.ask("/health")
        assert served.client(key).models.list().data
        assert key not in served.stderr()


def test_bad_flags_are_refused_before_the_model_is_read(tiny):
    for flag, value in [("--port", tiny.address[1]), ("--port", 65_536), ("--api-key", "")]:
        assert flag in run("serve", "no/such/folder", flag, value, status=2).stderr


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_its_work(stream, wordy):
    with serve(wordy, "--context", 65_536, "--batch", 1) as served:
        with closing(served.send(COMPLETIONS, {**ENDLESS, "stream": stream})):
            served.wait_for("running_sequences", 1)
        served.wait_for("cancelled_requests_total", 1)
        assert len(served.tokens([1], 2)) == served.metric("generated_tokens_total") == 2


def test_a_client_that_leaves_before_its_body_is_parsed_counts_as_cancelled(wordy):
    slow_to_parse = {"tokens": [1], **dict.fromkeys(map(str, range(100_000)))}
    with serve(wordy, "--context", 65_536) as served, ExitStack() as patient:
        for _ in range(4):
            patient.callback(served.send("/detokenize", slow_to_parse).close)
            served.send(COMPLETIONS, ENDLESS).close()
        served.wait_for("cancelled_requests_total", 4)


def test_health_answers_beside_unread_streams_and_a_full_queue(wordy):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags = ("--context", 65_536, "--batch", 2, "--threads", 1)
    with serve(wordy, *flags) as served:
        with ExitStack() as clients:
            for count, waiting in [(64, 62), (962, 1024)]:
                for _ in range(count):
                    unread = served.send(COMPLETIONS, {**ENDLESS, "stream": True})
                    clients.callback(unread.close)
                served.wait_for("running_sequences", 2)
                served.wait_for("waiting_requests", waiting)
                served.ask("/health")
            assert served.metric("generated_tokens_total") == 0
            assert "1024" in served.refusal(COMPLETIONS, {"prompt": [1]}, 429)
        served.wait_for("cancelled_requests_total", 1026)
        assert len(served.tokens([1], 2)) == 2


def test_mixed_requests_leave_no_wrong_answer_and_no_growth(smollm2, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    tokenizer.save_pretrained(tmp_path)
    model = load(
        make_model(tmp_path, vocab_size=len(tokenizer), num_hidden_layers=2, hidden_size=16)
    )
    start = some_tokens(48)
    chats = [[{"role": "user", "content": "Hé " * count}] for count in range(16)]
    turns = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    replies = [their_greedy(model, turn, 12) for turn in turns]
    prompts = [start[: 3 * seed] + some_tokens(1 + seed % 5, seed + 1) for seed in range(16)]
    answers = [their_greedy(model, prompt, 12) for prompt in prompts]
    small_bad = [case for case in BAD if len(repr(case)) < 10_000 and case[2] not in OF_TINY]

    def one(seed):
        draw = random.Random(seed)
        which, count, kind = draw.randrange(16), draw.randint(1, 12), draw.randrange(6)
        body = {"prompt": prompts[which], "max_tokens": count, "return_token_ids": True}
        if kind == 0:
            path, bad, cause = draw.choice(small_bad)
            assert cause in served.refusal(path, bad)
        elif kind == 1:
            with closing(
                served.send(COMPLETIONS, body | {"max_tokens": 60, "stream": True})
            ) as rude:
                if count % 2:
                    rude.getresponse().close()
        elif kind == 2:
            *_, last, done, _ = served.ask(COMPLETIONS, body | {"stream": True}).split("\n\n")
            assert done == "data: [DONE]"
            assert json.loads(last[6:])["choices"][0]["token_ids"] == answers[which][:count]
        elif kind == 5:
            found = served.ask(CHAT, {"messages": chats[which], "max_tokens": count, "stop": "\0"})
            text = tokenizer.decode(replies[which][:count], skip_special_tokens=True)
            assert found["choices"][0]["message"]["content"] == text
        else:
            more = {"logprobs": 2, "echo": True} if kind == 3 else {}
            assert served.tokens(prompts[which], count, **more) == answers[which][:count]

    with serve(tmp_path, *FLOAT, "--context", 512) as served, ThreadPoolExecutor(12) as clients:
        sizes = []
        for first in (0, 2000):
            list(clients.map(one, range(first, first + 2000)))
            served.wait_for("running_sequences", 0)
            sizes.append(served.status_bytes("VmRSS"))
    assert sizes[1] - sizes[0] < 1 << 20
