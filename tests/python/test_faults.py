"""Under every injected fault the answers are those of transformers, and the fault is named."""

import json
import os
import signal
import subprocess
import time

import pytest
import torch
from families import SETTINGS, make_family, size_of
from launchers import mpirun
from program import SHIM, command, run, run_json, run_rows, write_rows
from tiny import (
    FLOAT,
    edit_weights,
    largest_error,
    load,
    make_model,
    our_logits,
    some_tokens,
    their_greedy,
    their_logits,
)

LINK = {"kind": "bad_link", "from": "cpu:0", "to": "cpu:1"}
FAULTS = {
    **{kind: ("from=cpu:0,to=cpu:1", LINK) for kind in ("zeros", "nan", "bitflip", "stale")},
    **{
        kind: ("device=cpu:1", {"kind": kind, "device": "cpu:1"}) for kind in ("miscompute", "lost")
    },
}
SPLIT = ("--devices", "cpu:0,cpu:1", "--device-map", "balanced")
THREE = ("--devices", "cpu:0,cpu:1,cpu:2", "--device-map", "balanced")
PLACEMENTS = {
    "layer split": SPLIT,
    "two ranks": ("--tp", 2),
    "three ranks": ("--tp", 3),
    "two stages": ("--pp", 2),
}
PROMPTS = [some_tokens(count, seed=count) for count in (9, 30, 2, 17)]
NEW = 12


def inject(kind, after=0):
    return {"SHARDFIT_FAULT": f"kind={kind},{FAULTS[kind][0]},after_tokens={after}"}


def recovery(kind):
    fault = FAULTS[kind][1]
    return {**fault, "action": "stage_through_host" if fault == LINK else "replan"}


@pytest.fixture(scope="module")
def greedy(llama):
    model = load(llama)
    return [their_greedy(model, prompt, NEW) for prompt in PROMPTS]


def ask(folder, scratch, rows=1):
    file = write_rows(scratch / "rows.jsonl", [{"input_ids": ids} for ids in PROMPTS[:rows]])
    return "generate", folder, "--input", file, "--max-new-tokens", NEW, *FLOAT


@pytest.mark.parametrize("after", [0, 5])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", FAULTS)
def test_single_and_batch_calls_recover(kind, placement, after, llama, greedy, tmp_path):
    for count in (1, 4):
        flags = (*PLACEMENTS[placement], "--batch", 3, "--json")
        done = run(*ask(llama, tmp_path, count), *flags, env=inject(kind, after))
        rows = [json.loads(line) for line in done.stdout.splitlines()]
        assert [row["token_ids"] for row in rows] == greedy[:count]
        assert [row["recoveries"] for row in rows] == [[recovery(kind)]] * count
        [announced] = [line for line in done.stderr.splitlines() if "Recovering" in line]
        assert "cpu:1" in announced.split("Recovering")[0]


@pytest.fixture(scope="module")
def story(smollm2):
    asked = ("generate", smollm2, "--prompt", "Tell a story.", "--max-new-tokens", 8, *FLOAT)
    return asked, run(*asked).stdout


@pytest.mark.parametrize("kind", FAULTS)
def test_a_stream_neither_repeats_nor_drops_a_token(kind, story):
    asked, healthy = story
    for placement, after in ((SPLIT, 0), (SPLIT, 3), (("--tp", 2), 3)):
        done = run(*asked, *placement, env=inject(kind, after))
        assert done.stdout == healthy and "Recovering" in done.stderr


@pytest.mark.parametrize("placement", [SPLIT, ("--tp", 2)])
@pytest.mark.parametrize("kind", [kind for kind in FAULTS if kind != "lost"])
def test_each_fault_does_harm_without_the_checks(kind, placement, llama, tmp_path):
    """Else the tests above would prove nothing."""
    tokens, flags = some_tokens(8), (*placement, *FLOAT, "--no-checks", "--prefill", 4)
    expected = their_logits(load(llama), tokens)
    assert largest_error(our_logits(llama, tokens, tmp_path, *flags), expected) < 1e-3
    if kind == "nan":
        asked = ("logits", llama, "--tokens", "1,2", "--output", tmp_path / "out", "--strict")
        assert "not finite" in run(*asked, *flags[:-2], env=inject(kind), status=4).stderr
    else:
        found = our_logits(llama, tokens, tmp_path, *flags, env=inject(kind))
        assert largest_error(found, expected) > 1e-3


@pytest.mark.parametrize("after", [0, 5])
@pytest.mark.parametrize("kind", FAULTS)
def test_strict_and_a_launcher_name_the_fault_and_exit_4(kind, after, llama, tmp_path):
    for flags, launcher in (
        ((*SPLIT, "--strict"), ()),
        (("--tp", 2, "--strict"), ()),
        (("--tp", 2), mpirun(2)),
    ):
        options = {"env": inject(kind, after), "launcher": launcher, "status": 4}
        result = run_json(*ask(llama, tmp_path), *flags, **options)
        assert (result["ok"], result["faults"]) == (False, [FAULTS[kind][1]])
        assert "cpu:1" in result["error"]


def test_a_strict_stream_ends_with_its_last_correct_token(story):
    asked, healthy = story
    shown = run(*asked, *SPLIT, "--strict", env=inject("zeros", 3), status=4).stdout
    assert shown + "\n" == run(*asked, "--max-new-tokens", 3).stdout != healthy


@pytest.mark.parametrize("family", SETTINGS)
def test_every_family_recovers_past_its_window(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    model = load(folder)
    expected = [their_greedy(model, prompt, NEW) for prompt in PROMPTS[:2]]
    for kind, placement in (("lost", SPLIT), ("bitflip", ("--tp", 3)), ("miscompute", THREE)):
        # With drafts, the first row could end before the fault.
        flags = (*placement, "--speculate", "off")
        rows = run_rows(*ask(folder, tmp_path, 2), *flags, env=inject(kind, 15))
        assert [row["token_ids"] for row in rows] == expected
        assert rows[0]["recoveries"] == [recovery(kind)]


@pytest.mark.parametrize("kind", ["zeros", "nan", "bitflip", "stale"])
@pytest.mark.parametrize("budgets", ["cpu:0=300KB,cpu:1=1400KB", "cpu:0=450KB,cpu:1=450KB"])
def test_spoilt_choices_of_experts_are_a_bad_link(kind, budgets, tmp_path):
    folder, flags = make_family(tmp_path / "model", "mixtral"), ("--max-memory", budgets)
    row = run_json(*ask(folder, tmp_path), *flags, env=inject(kind, 3))
    assert row["token_ids"] == their_greedy(load(folder), PROMPTS[0], NEW)
    assert row["recoveries"] == [recovery(kind)]
    apart = {"": "cpu:0", "model.layers.1.mlp.experts": "cpu:1"}
    (tmp_path / "map.json").write_text(json.dumps(apart))
    asked = ("verify", folder, "--device-map", tmp_path / "map.json")
    assert run_json(*asked, env=inject(kind), status=4)["faults"] == [LINK]


def test_scoring_and_benchmarks_recover_too(llama, tmp_path):
    tokens, env = some_tokens(40), inject("stale", 25)
    found = our_logits(llama, tokens, tmp_path, *SPLIT, *FLOAT, "--prefill", 20, env=env)
    assert largest_error(found, their_logits(load(llama), tokens)) < 1e-3
    scored = ("eval", llama, "--dataset", write_rows(tmp_path / "rows", [{"input_ids": tokens}]))
    result = run_json(*scored, *SPLIT, env=inject("lost", 25))
    assert result["perplexity"] == pytest.approx(run_json(*scored)["perplexity"], 1e-5)
    assert result["recoveries"] == [recovery("lost")]
    timed = run_json("bench", llama, *SPLIT, "--prompt-tokens", 8, env=env)
    assert timed["recoveries"] == [recovery("stale")]


def test_devices_go_one_by_one_down_to_the_first_healthy_one(llama, greedy, tmp_path):
    half = size_of(llama) // 2
    budgets = ("--max-memory", ",".join(f"cpu:{n}={half}" for n in range(3)))
    script = "kind=miscompute,device=cpu:0;kind=lost,device=cpu:2,after_tokens=4"
    done = run(*ask(llama, tmp_path), *budgets, "--json", env={"SHARDFIT_FAULT": script})
    row = json.loads(done.stdout)
    assert row["token_ids"] == greedy[0]
    assert [step["device"] for step in row["recoveries"]] == ["cpu:0", "cpu:2"]
    assert "now runs on cpu:1 alone, with" in done.stderr and "on disk" in done.stderr

    script += ";kind=miscompute,device=cpu:1,after_tokens=8"
    result = run_json(*ask(llama, tmp_path), *budgets, env={"SHARDFIT_FAULT": script}, status=4)
    assert [fault["device"] for fault in result["faults"]] == ["cpu:0", "cpu:2", "cpu:1"]
    assert "no other device" in result["error"]


def test_a_recovery_keeps_to_a_saved_plans_refusal_of_offload(llama, greedy, tmp_path):
    most = size_of(llama) * 3 // 4
    flags = ("--max-memory", f"cpu:0={most},cpu:1={most}", "--context", 30, *FLOAT, "--json")
    asked = (*ask(llama, tmp_path)[: -len(FLOAT)], "--plan", tmp_path / "plan.json")
    (tmp_path / "plan.json").write_text(run("plan", llama, *flags).stdout)
    assert run_json(*asked, env=inject("lost", 2))["token_ids"] == greedy[0]
    run(*asked, "--strict", env=inject("lost", 2), status=4)
    (tmp_path / "plan.json").write_text(run("plan", llama, *flags, "--no-offload").stdout)
    assert "--no-offload" in run_json(*asked, env=inject("lost", 2), status=4)["error"]


def test_one_device_is_guarded_too(llama, tmp_path):
    env = {"SHARDFIT_FAULT": "kind=miscompute,device=cpu,after_tokens=3"}
    result = run_json(*ask(llama, tmp_path), env=env, status=4)
    assert result["faults"] == [{"kind": "miscompute", "device": "cpu"}]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The shim is slow."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    folder = make_model(tmp_path_factory.mktemp("small"), **shape)
    return folder, their_greedy(load(folder), PROMPTS[0], NEW)


@pytest.mark.parametrize("placement", [("--device-map", "balanced"), ("--tp", 2)])
@pytest.mark.parametrize("act", ["stale,from=0,to=1", "miscompute,device=cuda:0"])
def test_gpus_recover(act, placement, small, tmp_path):
    folder, expected = small
    env = {**SHIM, "SHARDFIT_FAULT": f"kind={act},after_tokens=4"}
    row = run_json(*ask(folder, tmp_path), "--devices", "0,1", *placement, env=env)
    assert row["token_ids"] == expected and len(row["recoveries"]) == 1


def test_a_lost_gpu_takes_all_gpus_and_says_how_to_restart(small, tmp_path):
    folder, expected = small
    env = {**SHIM, "SHARDFIT_FAULT": "kind=lost,device=cuda:0,after_tokens=4"}
    env["CUDA_VISIBLE_DEVICES"] = "1,GPU-aaaa"
    for flags in ((), ("--tp", 2), ("--pp", 2)):
        done = run(*ask(folder, tmp_path), *flags, "--json", env=env)
        assert json.loads(done.stdout)["token_ids"] == expected
        assert "restart it with CUDA_VISIBLE_DEVICES=GPU-aaaa." in done.stderr
        assert "runs on cpu alone" in done.stderr
    for flags in (("--devices", "0,1"), ("--devices", "0,1", "--tp", 2), ("--no-offload",)):
        result = run_json(*ask(folder, tmp_path), *flags, env=env, status=4)
        assert result["faults"] == [{"kind": "lost", "device": "cuda:0"}]
        assert "CUDA_VISIBLE_DEVICES=GPU-aaaa." in result["error"]


def test_weights_streamed_from_the_host_are_checked_too(small, tmp_path):
    folder, expected = small
    plan = run_json("plan", folder, "--devices", "0,cpu", "--context", 30, *FLOAT, env=SHIM)
    # No activation leaves the GPU.
    plan["placements"][1]["stored"] = plan["device_map"]["model.layers.0"] = "cpu"
    (tmp_path / "plan.json").write_text(json.dumps({**plan, "piece_bytes": 4096}))
    env = {**SHIM, "SHARDFIT_FAULT": "kind=bitflip,from=cpu,to=0,after_tokens=4"}
    row = run_json(*ask(folder, tmp_path)[: -len(FLOAT)], "--plan", tmp_path / "plan.json", env=env)
    assert row["token_ids"] == expected
    assert row["recoveries"][0]["from"] == "cpu"


@pytest.mark.parametrize("placement", [(), SPLIT, ("--tp", 2)])
def test_a_model_that_overflows_is_blamed_by_its_layer(placement, own_llama, tmp_path):
    def enlarge(tensors):
        for name in ("up", "down"):
            tensors[f"model.layers.2.mlp.{name}_proj.weight"].mul_(1e25)

    edit_weights(own_llama, enlarge)
    for asked in (ask(own_llama, tmp_path), ("verify", own_llama)):
        done = run(*asked, *placement, "--json", status=4)
        result = json.loads(done.stdout)
        assert result["faults"] == [] and "Recovering" not in done.stderr
        assert "model.layers.2:" in result["error"] and "cpu:" not in result["error"]


def test_a_token_that_only_the_probe_uses_may_be_broken(own_llama, greedy, tmp_path):
    unused = sorted(set(range(256)) - set(PROMPTS[0]) - set(greedy[0]))
    edit_weights(
        own_llama,
        lambda t: t["model.embed_tokens.weight"].index_fill_(0, torch.tensor(unused), torch.nan),
    )
    row = run_json(*ask(own_llama, tmp_path), *SPLIT, "--strict")
    assert (row["token_ids"], row["recoveries"]) == (greedy[0], [])


def test_a_bad_fault_spec_is_bad_input_and_an_idle_one_a_warning(llama, tmp_path):
    asked = (*ask(llama, tmp_path), *SPLIT, "--json")
    assert "'fire'" in run(*asked, env={"SHARDFIT_FAULT": "kind=fire"}, status=2).stderr
    done = run(*asked, "--device-map", "auto", env=inject("lost"))
    assert "names cpu:1" in done.stderr and json.loads(done.stdout)["recoveries"] == []


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_program_and_leaves_nothing_half_written(sent, smollm2, tmp_path):
    tokens = ",".join(["7"] * 2000)
    for line in (
        ("logits", smollm2, "--tokens", tokens, "--tp", 2, "--output", tmp_path / "out"),
        ("compress", smollm2, "--scheme", "W4A16", "--threads", 1, "--output", tmp_path / "out"),
    ):
        with subprocess.Popen(
            command(*line),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(sent, signal.SIG_DFL),
        ) as process:
            while not os.listdir(tmp_path) and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(sent)
            assert "error" not in process.communicate(timeout=10)[1]
        assert process.returncode == -sent
        assert os.listdir(tmp_path) == []
