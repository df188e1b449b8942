"""Drafting with a checkpoint's multi-token prediction (MTP) head, against transformers' layer."""

import json
import shutil

import pytest
import torch
from families import make_family, make_wrapped
from launchers import mpirun
from program import SHIM, run, run_json, run_rows
from serving import serve
from test_speculation import NEW_TOKENS, PROMPTS, SAMPLED, generate, tokens_of, total
from tiny import FLOAT, edit_weights, load, their_greedy
from transformers.modeling_layers import MtpLayer

FAMILIES = ["qwen3_5", "qwen3_next", "deepseek_v3"]
MTP = ("--speculate", "mtp")
QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}
DEEPSEEK_NAMES = {name: f"model.layers.4.{name}" for name in ("enorm", "hnorm", "eh_proj")}
DEEPSEEK_NAMES |= {"mtp_block": "model.layers.4", "post_norm": "model.layers.4.shared_head.norm"}


def round_vocabulary(tensors):
    """The drafter's 4-bit copies of the embedding and the LM head then lose nothing."""
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            codes = (tensor * 16).round().clamp(-8, 7)
            codes[:, 0::32], codes[:, 1::32] = -8, 7
            tensors[name] = codes / 16


class Head:
    def __init__(self, model):
        self.model, self.decoder = model, model.get_decoder()
        block = self.decoder.layers[-1]
        config, last = self.decoder.config, len(self.decoder.layers) - 1
        torch.manual_seed(0)
        self.layer = MtpLayer(config, type(block), type(block.input_layernorm), last)
        self.layer.mtp_block.load_state_dict(block.state_dict())
        for norm in (self.layer.enorm, self.layer.hnorm, self.layer.post_norm):
            torch.nn.init.uniform_(norm.weight, 0.5, 1.5)

    @torch.no_grad()
    def model_states(self, tokens):
        return self.decoder(torch.tensor([tokens])).last_hidden_state

    def own_states(self, states, next_tokens):
        embedded = self.decoder.embed_tokens(torch.tensor([next_tokens]))
        positions = torch.arange(len(next_tokens))[None]
        is_multimodal = hasattr(self.decoder.rotary_emb, "mrope_section")
        angles = self.decoder.rotary_emb(
            embedded, positions.expand(3, 1, -1) if is_multimodal else positions
        )
        mask = torch.full((len(next_tokens),) * 2, -torch.inf).triu(1)[None, None]
        return self.layer(embedded, states, angles, mask, positions, None)

    def train(self, texts):
        """A short training makes the head right on some of the texts' tokens, but not on all."""
        optimizer = torch.optim.Adam(self.layer.parameters(), 3e-3)
        examples = [(self.model_states(text[:-2]), text) for text in texts]
        for states, text in examples * 7:
            first = self.own_states(states, text[1:-1])
            second = self.own_states(torch.cat([states[:, :1], first[:, :-1]], 1), text[1:-1])
            logits = self.model.lm_head(torch.cat([first[0], second[0]]))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.tensor(text[2:] * 2)).backward()
            optimizer.step()

    @torch.no_grad()
    def accepted(self, prompt, answer, drafts):
        """Counts the drafts that equal the answer, if every step drafts that many tokens."""
        text, count = prompt + answer, 0
        model_states, known = self.model_states(text), len(prompt) + 1
        while known < len(text):
            states = model_states[:, : known - 1]
            for _ in range(min(drafts, len(text) - known - 1)):
                state = self.own_states(states, text[1:known])[:, -1:]
                if self.model.lm_head(state).argmax() != text[known]:
                    break
                states, known, count = torch.cat([states, state], 1), known + 1, count + 1
            known += 1
        return count


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a model's folder, its head and transformers' answers, each made once."""
    known = {}

    def make(family):
        folder = tmp_path_factory.mktemp(family) / "model"
        if family == "qwen3_5":
            make_wrapped(folder, family, "qwen3_5_text")
        else:
            make_family(folder, family, num_nextn_predict_layers=1)
        edit_weights(folder, round_vocabulary)
        head = Head(load(folder).requires_grad_(False))
        answers = [their_greedy(head.model, prompt, NEW_TOKENS) for prompt in PROMPTS]
        head.train([prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)])
        names, stored = DEEPSEEK_NAMES if family == "deepseek_v3" else QWEN_NAMES, {}
        for name, tensor in head.layer.state_dict().items():
            module, rest = name.split(".", 1)
            stored[f"{names[module]}.{rest}"] = tensor
        edit_weights(folder, lambda tensors: tensors.update(stored))
        return folder, head, answers

    return lambda family: known.get(family) or known.setdefault(family, make(family))


def accepted_of(rows):
    return [row["speculation"]["accepted"] for row in rows]


def expected_of(head, answers, drafts):
    pairs = zip(PROMPTS, answers, strict=True)
    return [head.accepted(prompt, answer, drafts) for prompt, answer in pairs]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_drafts_are_those_of_transformers_and_the_tokens_stay(family, made):
    folder, head, answers = made(family)
    # In a longer answer, a recurrent model may take a step without drafts.
    answers = [answer[:32] for answer in answers]
    for drafts in (1, 3):
        rows = generate(folder, *MTP, "--draft-tokens", drafts, "--max-new-tokens", 32)
        assert tokens_of(rows) == answers
        assert accepted_of(rows) == expected_of(head, answers, drafts)
        assert 10 < total(rows, "accepted") < total(rows, "drafted")
    assert {row["speculation"]["method"] for row in rows} == {"mtp"}
    plain = generate(folder, "--speculate", "off", *SAMPLED)
    assert tokens_of(generate(folder, *MTP, *SAMPLED)) == tokens_of(plain)


def test_the_drafts_are_the_same_in_every_placement(made, tmp_path):
    folder, head, answers = made("deepseek_v3")
    expected = expected_of(head, answers, 2)
    (on_disk := tmp_path / "map.json").write_text(json.dumps({"": "disk"}))
    flags = (*MTP, "--draft-tokens", 2)
    split = ("--devices", "cpu:0,cpu:1", "--device-map", "balanced")
    for placement, options in [
        (("--device-map", on_disk), {}),
        (split, {}),
        (("--tp", 2), {}),
        (("--pp", 2), {}),
        (("--pp", 2), {"launcher": mpirun(2)}),
    ]:
        rows = generate(folder, *flags, *placement, **options)
        assert (tokens_of(rows), accepted_of(rows)) == (answers, expected), placement

    fault = {"SHARDFIT_FAULT": "kind=lost,device=cpu:1,after_tokens=20"}
    rows = generate(folder, *flags, *split, env=fault)
    assert tokens_of(rows) == answers and rows[-1]["recoveries"]
    assert total(rows, "accepted") > sum(expected) / 2


def test_a_saved_plan_keeps_the_head(made, tmp_path):
    folder, head, answers = made("deepseek_v3")
    flags = (*MTP, "--draft-tokens", 2, *FLOAT, "--context", 128)
    (tmp_path / "plan.json").write_text(run("plan", folder, *flags, "--json").stdout)
    ask = ("--plan", tmp_path / "plan.json", "--input", "-", "--max-new-tokens", NEW_TOKENS)
    row = json.dumps({"input_ids": PROMPTS[0]})
    found = run_rows("generate", folder, *ask, "--ignore-eos", stdin=row)
    assert accepted_of(found) == [head.accepted(PROMPTS[0], answers[0], 2)]


def test_a_gpu_runs_the_head(made):
    folder, head, answers = made("qwen3_5")
    flags = (*MTP, "--devices", 0, "--draft-tokens", 2, "--max-new-tokens", 16)
    rows = generate(folder, *flags, prompts=PROMPTS[:1], env=SHIM)
    assert tokens_of(rows) == [answers[0][:16]]
    assert accepted_of(rows) == [head.accepted(PROMPTS[0], answers[0][:16], 2)]


def test_a_quantized_model_keeps_its_head(made, tmp_path):
    folder, _, _ = made("qwen3_5")
    run("compress", folder, "--scheme", "W8A16", "--output", tmp_path / "out")
    for model, *flags in [(tmp_path / "out",), (folder, "--quantize", "W8A16")]:
        rows = generate(model, *flags, *MTP, "--draft-tokens", 2)
        assert tokens_of(rows) == tokens_of(generate(model, *flags, "--speculate", "off"))
        assert total(rows, "accepted") > 10


def test_a_server_drafts_after_a_cached_prefix(made):
    folder, head, answers = made("deepseek_v3")
    prompt, answer = PROMPTS[1], answers[1]
    with serve(folder, *FLOAT, *MTP, "--draft-tokens", 2, "--batch", 1) as served:
        for _ in range(2):
            assert served.tokens(prompt, NEW_TOKENS, ignore_eos=True) == answer
        assert served.metric("accepted_tokens_total") == 2 * head.accepted(prompt, answer, 2)


def test_the_head_is_the_default_if_it_is_whole_and_saves_time(made, tmp_path):
    folder, _, _ = made("qwen3_5")
    slow = {"name": "cpu", "read_bytes_per_second": 1e6, "flops": 1e9}
    (hardware := tmp_path / "slow.json").write_text(json.dumps({"devices": [slow]}))
    plan = run_json("plan", folder, "--hardware", hardware)
    assert (plan["speculate"], plan["speculation"]["method"]) == ("auto", "mtp")
    assert not any("mtp" in note for note in plan["notes"])
    assert run_json("plan", folder)["speculation"]["method"] == "ngram"

    damaged = shutil.copytree(folder, tmp_path / "damaged")
    edit_weights(damaged, lambda tensors: tensors["mtp.fc.weight"].fill_(torch.nan))
    rows = generate(damaged, "--hardware", hardware, "--quantize", "W8A16")
    assert rows[0]["speculation"]["method"] == "ngram"

    broken = make_family(tmp_path / "broken", "qwen3_5_text")
    assert "has none" in run("plan", broken, *MTP, status=2).stderr
    edit_weights(broken, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128)}))
    assert "mtp.pre_fc_norm_embedding" in run("plan", broken, *MTP, status=2).stderr
    assert run_json("plan", broken, "--hardware", hardware)["speculation"]["method"] == "ngram"
