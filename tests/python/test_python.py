"""The Python package, as the wheel installs it."""

import datetime
import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from program import run, run_json, run_rows, write_rows
from tiny import load, make_model, some_tokens, their_greedy, their_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:the model has no tokenizer")

ROWS = [{"input_ids": some_tokens(24, seed)} for seed in range(12)]


@pytest.fixture(scope="module")
def shardfit(wheel_venv):
    (site,) = wheel_venv.glob("lib/*/site-packages")
    sys.path.append(str(site))
    yield __import__("shardfit")
    sys.path.remove(str(site))


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("wordy"), max_position_embeddings=1 << 18)


def test_text_is_transformers(shardfit, smollm2):
    model, tokenizer = load(smollm2), AutoTokenizer.from_pretrained(smollm2)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi, 你好"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    expected = their_greedy(model, prompt, 10)
    text = tokenizer.decode(expected, skip_special_tokens=True)
    with shardfit.load(smollm2, activations="float", context=64) as ours:
        found = ours.generate("Hi, 你好", system="Be brief.", max_new_tokens=10, temperature=0)
        assert (found.text, found.token_ids, found.prompt_token_ids) == (text, expected, prompt)
        assert "".join(ours.stream(turns, max_new_tokens=10)) == text
        assert ours.generate(turns, stop=["\0", text[4:7]]).text == text[: text.index(text[4:7])]
        assert ours.encode("-Hi", raw=True) == tokenizer("-Hi").input_ids
        assert ours.decode(prompt) == tokenizer.decode(prompt)
    with pytest.raises(shardfit.InputError, match="closed"):
        ours.generate("Hi")


@pytest.mark.parametrize("method", ["ngram", "substitute", "draft_model"])
def test_a_drafter_leaves_the_tokens_as_they_are(method, shardfit, llama):
    prompt = some_tokens(30, vocabulary=12)
    drafter = {"draft_model": llama} if method == "draft_model" else {"speculate": method}
    with shardfit.load(llama, activations="float", context=128, draft_tokens=3, **drafter) as ours:
        found = ours.generate(prompt, max_new_tokens=48)
    assert found.token_ids == their_greedy(load(llama), prompt, 48)
    assert found.speculation["method"] == method and found.speculation["drafted"] > 0


@pytest.mark.parametrize("placement", [{"tp": 3}, {"max_memory": {"cpu": 500_000}}], ids=str)
def test_batches_and_logits_are_transformers(placement, shardfit, llama):
    model, prompts = load(llama), [some_tokens(3 + seed, seed) for seed in range(10)]
    with shardfit.load(llama, activations="float", context=32, **placement) as ours:
        found = ours.generate_batch(map(np.array, prompts), max_new_tokens=5)
        logits = ours.logits(torch.tensor(prompts[-1]))
    assert [one.token_ids for one in found] == [their_greedy(model, ids, 5) for ids in prompts]
    np.testing.assert_allclose(logits, their_logits(model, prompts[-1]).numpy(), atol=1e-3)
    assert logits.dtype == np.float32


def test_a_device_map_goes_straight_into_transformers(shardfit, llama, tmp_path):
    plan = shardfit.plan(llama, max_memory={"cpu": "600KiB"}, context=16)
    assert set(plan.device_map.values()) == {"cpu", "disk"}
    placed = AutoModelForCausalLM.from_pretrained(
        llama, device_map=plan.device_map, offload_folder=tmp_path
    )
    expected = their_greedy(load(llama), [1, 2], 4)
    assert their_greedy(placed, [1, 2], 4) == expected
    for choice in ({"plan": plan}, {"device_map": plan.device_map}):
        with shardfit.load(llama, **choice) as ours:
            assert ours.plan.device_map == plan.device_map
            assert ours.generate([1, 2], max_new_tokens=4).token_ids == expected
    assert "disk" in repr(plan) and "<h1>" in plan.to_html()

    gpus = shardfit.plan(llama, max_memory={0: "22GiB", "cpu": "96GiB"})
    assert set(gpus.device_map.values()) == {0}
    assert shardfit.plan(llama, tp=2).tensor_parallel["size"] == 2


def test_keywords_mirror_the_flags(shardfit):
    options = shardfit._options
    sampling = options.GenerationOptions.__annotations__

    def flags(command):
        found = re.findall(r"^  --([a-z-]+)", run(command, "--help").stdout, re.MULTILINE)
        return {flag.replace("-", "_") for flag in found} - {"json", "output", "dataset", "seed"}

    def keywords(*kinds):
        return {key for kind in kinds for key in kind.__annotations__} - {"seed"}

    assert flags("verify") == keywords(options.PlacementOptions)
    assert flags("chat") - flags("verify") == {*sampling, "system"} - {"seed"}
    assert flags("eval") == keywords(options.EvaluateOptions)
    assert flags("finetune") == keywords(options.FinetuneOptions)
    assert flags("compress") == keywords(options.CompressOptions)
    assert flags("merge") == keywords(options.MergeOptions) | {"adapter"}


def test_errors_have_types(shardfit, llama, tmp_path, monkeypatch):
    tight = {"max_memory": {"cpu": "100KiB"}, "offload": False}
    for call in (shardfit.plan, shardfit.load, lambda *a, **k: shardfit.evaluate(*a, ROWS, **k)):
        with pytest.raises(shardfit.DoesNotFitError) as misfit:
            call(llama, **tight)
        assert misfit.value.plan.shortfall_bytes > 0
        with pytest.raises(shardfit.InputError, match="22Gb!"):
            call(llama, max_memory={0: "22Gb!"})
        with pytest.raises(shardfit.InputError, match="context"):
            call(llama, context=True)
        with pytest.raises(TypeError, match="max_mem"):
            call(llama, max_mem=1)
    with shardfit.load(llama) as model:
        for bad, cause in [([1, 256], "256"), ({"words": "a"}, "input_ids"), (b"a", "bytes")]:
            with pytest.raises(shardfit.InputError, match=cause):
                model.generate(bad)
        with pytest.raises(shardfit.InputError, match="temperature"):
            list(model.stream([1], temperature=-1))
        assert len(model.generate([1], max_new_tokens=2).token_ids) == 2
    with pytest.raises(shardfit.InputError, match="line 2"):
        shardfit.evaluate(llama, [ROWS[0], {"input_ids": "a"}])

    monkeypatch.setenv("SHARDFIT_FAULT", "kind=lost,device=cpu:1")
    split = {"devices": ["cpu:0", "cpu:1"], "device_map": "balanced"}
    with pytest.raises(shardfit.FaultError) as fault:
        shardfit.load(llama, **split, strict=True)
    assert fault.value.faults == [{"kind": "lost", "device": "cpu:1"}]
    with pytest.warns(RuntimeWarning, match="cpu:1"), shardfit.load(llama, **split) as model:
        assert model.generate([1], max_new_tokens=1).recoveries


def test_any_iterable_of_rows_gives_what_a_file_does(shardfit, llama, tmp_path):
    from datasets import Dataset

    file = write_rows(tmp_path / "rows.jsonl", ROWS)
    extras = {"seen": datetime.date(2020, 1, 1), "score": float("nan")}
    dataset = Dataset.from_list([row | extras for row in ROWS])
    expected = run_json("eval", llama, "--dataset", file)["perplexity"]
    for rows in (
        file,
        dataset,
        dataset.with_format("torch", ["input_ids"]),
        (row["input_ids"] for row in ROWS),
        [
            {"input_ids": [*ids, 0], "Attention_Mask": [1] * len(ids) + [0]}
            for ids in (row["input_ids"] for row in ROWS)
        ],
    ):
        assert shardfit.evaluate(llama, rows).perplexity == expected
    assert shardfit.evaluate(llama, itertools.cycle(ROWS), max_samples=12).perplexity == expected

    scheme = ("--scheme", "W4A16", "--group-size", 32)
    run("compress", llama, "--dataset", file, "--output", tmp_path / "theirs", *scheme)
    report = shardfit.compress(llama, tmp_path / "ours", dataset, scheme="W4A16", group_size=32)
    weights = (report.path / "model.safetensors").read_bytes()
    assert weights == (tmp_path / "theirs/model.safetensors").read_bytes()
    assert report.kl_divergence > 0 and len(report.modules) == 28

    flags = ("--steps", 15, "--no-shuffle", "--lora-targets", "q_proj,v_proj")
    steps = run_rows("finetune", llama, "--dataset", file, "--output", tmp_path / "a", *flags)
    options = {"steps": 15, "shuffle": False, "lora_targets": ["q_proj", "v_proj"]}
    tuned = shardfit.finetune(llama, iter(ROWS), tmp_path / "b", **options)
    assert [step.loss for step in tuned.steps] == [step["loss"] for step in steps]
    merged = shardfit.merge(llama, tuned.path, tmp_path / "merged")
    assert shardfit.evaluate(merged, ROWS).perplexity < expected


def test_a_jobs_messages_do_not_depend_on_standard_error(shardfit, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_DEBUG", "files")  # The loader then writes to standard error at exit.
    with pytest.warns(RuntimeWarning, match="^rounding to nearest uses no calibration data"):
        shardfit.compress(llama, tmp_path / "out", ROWS, scheme="W8A16", method="rtn")
    with pytest.raises(shardfit.InputError, match="W9A9") as refused:
        shardfit.compress(llama, tmp_path / "other", scheme="W9A9")
    assert "\n" not in str(refused.value)


def test_values_are_not_misread(shardfit, llama):
    import pandas

    expected = shardfit.evaluate(llama, ROWS).perplexity
    mask = [0] * 3 + [1] * 24
    padded = [{"input_ids": [2] * 3 + row["input_ids"], "attention_mask": mask} for row in ROWS]
    assert shardfit.evaluate(llama, padded).perplexity == expected
    for columns in (pandas.DataFrame(ROWS), ROWS[0]):
        with pytest.raises(shardfit.InputError, match="no sequence of rows"):
            shardfit.evaluate(llama, columns)
    with pytest.raises(shardfit.InputError, match=r"^the data set line 1.*'words'"):
        shardfit.evaluate(llama, [{"words": "a"}])
    with pytest.raises(shardfit.InputError, match="quantize"):
        _ = shardfit.plan(llama, quantize="W8A16").device_map
    options = {"devices": np.array(["cpu"]), "max_memory": {"cpu": 0.9 * 2**30}}
    with shardfit.load(llama, **options) as model:
        for bad in ({"stop": [37]}, {"stop": True}, {"ignore_eos": "no"}, {"raw": True}):
            with pytest.raises(shardfit.InputError, match=next(iter(bad))):
                model.stream([1], **bad)


def test_forks_hang_nothing(shardfit, llama):
    with shardfit.load(llama) as model, ExitStack() as workers:

        def child():
            with pytest.raises(shardfit.InputError, match="forked"):
                model.generate([1])
            model.close()
            refused.set()
            time.sleep(600)

        def rows():
            worker = multiprocessing.get_context("fork").Process(target=child)
            worker.start()
            workers.callback(worker.kill)
            yield from ROWS

        refused = multiprocessing.Event()
        assert shardfit.evaluate(llama, rows()).samples == 12
        assert refused.wait(30) and multiprocessing.active_children()


def test_no_work_outlives_python(wheel_venv, smollm2, llama, tmp_path):
    def python(code):
        script = f"import os, shardfit\n{code}"
        subprocess.run(
            [wheel_venv / "bin/python", "-c", script], cwd=tmp_path, timeout=30, check=True
        )

    stream = "stream('Hi', max_new_tokens=4000, ignore_eos=True)"
    python(f"left = shardfit.load('{smollm2}').{stream}\nnext(left)")
    # The steps are slow, or the job would end by writing to a closed pipe.
    options = "steps=9999, grad_accum=2000, on_step=lambda step: os._exit(0)"
    python(f"shardfit.finetune('{llama}', [[1, 2]], 'out', {options})")
    deadline = time.monotonic() + 30
    # The job saves a checkpoint, and then removes its hidden folder.
    while [path.name for path in tmp_path.iterdir()] != ["out"]:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert [path.name[:11] for path in (tmp_path / "out").iterdir()] == ["checkpoint-"]


def test_a_modules_name_stays_text_on_the_page(shardfit, llama):
    text = shardfit.plan(llama).to_json().replace("model.norm", '\\"><script>')
    page = shardfit.Plan(text).to_html()
    assert page.count("&#34;&#62;&#60;script&#62;") == 3 and "<script" not in page


def test_rows_that_raise_leave_no_output(shardfit, llama, tmp_path):
    def rows():
        yield from ROWS
        raise KeyError("the source broke")

    with pytest.raises(KeyError):
        shardfit.finetune(llama, rows(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@contextmanager
def interrupted():
    """The signal comes from Python code, which can run only if the GIL is free."""
    timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()


def test_ctrl_c_ends_a_call_and_the_model_goes_on(shardfit, wordy, tmp_path):
    # Each of these would take hours.
    with shardfit.load(wordy, context=1 << 18, batch=1) as model:
        expected = model.generate([1], max_new_tokens=4)
        with interrupted():
            model.generate([1], max_new_tokens=1 << 18)
        with interrupted():
            list(model.stream([1], max_new_tokens=1 << 18))
        with interrupted():
            model.logits([1] * (1 << 18))
        assert model.generate([1], max_new_tokens=4) == expected
    with interrupted():
        shardfit.finetune(wordy, ROWS, tmp_path / "out", steps=10**8)
    # The signal may have come before the first update.
    assert {path.name[:11] for path in tmp_path.glob("*/*")} <= {"checkpoint-"}
    assert {path.name for path in tmp_path.iterdir()} <= {"out"}


def test_a_stream_that_is_left_ends(shardfit, smollm2):
    with shardfit.load(smollm2, batch=1) as model:
        for _ in model.stream("Hi", max_new_tokens=4000, ignore_eos=True):
            break
        kept = model.stream("Hi", max_new_tokens=4000, ignore_eos=True)
        assert next(kept)
    with pytest.raises(shardfit.Error, match="cancelled"):
        list(kept)
