"""What `finetune` and `merge` save is what was learned, and old saved states still resume."""

import json
import os
import shutil
import subprocess
from itertools import count

import pytest
import torch
from calibration import SAMPLES, dataset, divergence
from families import make_wrapped
from program import BIN, command, run, write_rows
from quantized import upstream
from safetensors.torch import load_file
from test_pinned import STORED
from tiny import FLOAT, edit_json, load, make_model, some_tokens
from tokenizers import Tokenizer
from tokenizers.models import BPE
from training import finetune, random_adapter, refusal, summed_loss, with_adapter
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

ROW = some_tokens(24)
W4 = ("W4A16", "--group-size", 32)


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("half"), dtype=torch.bfloat16)


@torch.no_grad()
def loss_of(model):
    return summed_loss(model, ROW, None).item() / (len(ROW) - 1)


def as_users_load(folder):
    """In the type that the config names. Only the arithmetic is float32."""
    return AutoModelForCausalLM.from_pretrained(folder).float()


def dtypes_of(folder):
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors").values()
    return {config["dtype"], *(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)}


def train(model, output, *flags):
    return [step["loss"] for step in finetune(model, output, *FLOAT, *flags, rows=[ROW])]


@pytest.mark.parametrize(("rate", "dtype"), [(2e-5, "float32"), (1e-2, "bfloat16")])
def test_full_training_saves_what_it_gained(rate, dtype, half, tmp_path):
    flags = ("--full", "--learning-rate", rate)
    before, *_, after = train(half, tmp_path / "longer", *flags, "--steps", 11)
    train(half, tmp_path / "out", *flags, "--steps", 10, "--save-every", 10)
    for folder in (tmp_path / "out", tmp_path / "out/checkpoint-10"):
        assert dtypes_of(folder) == {dtype}
        assert before - loss_of(as_users_load(folder)) > 0.95 * (before - after) > 0


@pytest.mark.parametrize(("rate", "dtype"), [(2e-4, "float32"), (3e-2, "bfloat16")])
def test_merge_saves_what_the_adapter_gained(rate, dtype, half, tmp_path):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    before = train(half, adapter, "--steps", 4, "--learning-rate", rate)[0]
    after = loss_of(with_adapter(load(half), adapter))
    run("merge", half, "--adapter", adapter, "--output", merged)
    assert dtypes_of(merged) == {dtype}
    assert before - loss_of(as_users_load(merged)) > 0.95 * (before - after) > 0


def test_a_config_that_would_load_float32_weights_in_16_bits_is_corrected(own_llama, tmp_path):
    edit_json(own_llama / "config.json", dtype="bfloat16")
    train(own_llama, tmp_path / "out", "--full", "--steps", 2)
    assert dtypes_of(tmp_path / "out") == {"float32"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_type_that_is_asked_for(dtype, half, tmp_path):
    adapter, flag = random_adapter(half, tmp_path / "adapter"), ("--save-dtype", dtype)
    run("merge", half, "--adapter", adapter, "--output", tmp_path / "merged", *flag)
    expected = with_adapter(load(half), adapter).merge_and_unload().to(getattr(torch, dtype))
    torch.testing.assert_close(
        load_file(tmp_path / "merged/model.safetensors"), expected.state_dict()
    )
    train(half, tmp_path / "full", "--full", "--steps", 1, *flag)
    assert dtypes_of(tmp_path / "merged") == dtypes_of(tmp_path / "full") == {dtype}


def test_an_adapter_has_no_other_type(llama, tmp_path):
    assert "--full" in refusal(llama, tmp_path / "out", "--save-dtype", "float16")


def test_rounding_that_would_undo_an_adapter_is_refused(half, tmp_path):
    small, adapter, output = tmp_path / "small", tmp_path / "adapter", tmp_path / "out"
    run("compress", half, "--scheme", *W4, "--output", small)
    before = train(small, adapter, "--steps", 8, "--learning-rate", 1e-3)[0]
    after = train(small, tmp_path / "next", "--adapter", adapter, "--steps", 1)[0]
    ask = ("merge", small, "--adapter", adapter, "--output", output, "--scheme")
    for scheme in (W4, ["MXFP4A16"]):
        said = run(*ask, *scheme, status=2).stderr
        assert all(
            cure in said for cure in ("--adapter", "without --scheme", "FP8_DYNAMIC", "--force")
        )
        assert not output.exists()
    run(*ask, "W8A16")
    assert before - loss_of(upstream(output)) > 0.8 * (before - after) > 0
    run(*ask, *W4, "--force", "--overwrite")


def test_a_model_trained_from_quantized_weights_is_not_rounded_back_to_them(half, tmp_path):
    small, adapter, output = (
        tmp_path / "small",
        tmp_path / "adapter",
        ("--output", tmp_path / "out"),
    )
    run("compress", half, "--scheme", *W4, "--output", small)
    train(small, adapter, "--steps", 2)
    run("merge", small, "--adapter", adapter, "--output", tmp_path / "merged")
    train(small, tmp_path / "full", "--full", "--steps", 2)
    for name in ("merged", "full"):
        for scheme in (W4, ["W8A16"]):
            ask = ("compress", tmp_path / name, *output, "--overwrite", "--scheme")
            assert "trained from int4" in run(*ask, *scheme, status=2).stderr
        run(*ask, "FP8_DYNAMIC")
        run(*ask, *W4, "--force")

    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "a_stage: {run_type: train}\n"
        "b_stage: {b_modifiers: {QuantizationModifier: {scheme: W4A16, ignore: lm_head}}}\n"
    )
    assert "quantizes them again" in refusal(small, tmp_path / "staged", "--recipe", recipe)
    train(small, tmp_path / "staged", "--recipe", recipe, "--force")


def test_a_small_adapter_survives_quantizing_a_dense_model(half, tmp_path):
    adapter, scheme = tmp_path / "adapter", ("--scheme", "W8A16")
    before = train(half, adapter, "--steps", 4)[0]
    gain = before - loss_of(with_adapter(load(half), adapter))
    run("merge", half, "--adapter", adapter, *scheme, "--output", tmp_path / "merged")
    run("compress", half, *scheme, "--output", tmp_path / "plain")
    plain, merged = (loss_of(upstream(tmp_path / name)) for name in ("plain", "merged"))
    assert plain - merged > 0.8 * gain > 0


@pytest.mark.parametrize(
    "scheme", [W4, ["NVFP4A16"], ["FP8_BLOCK", "--quantize-head", "W8A16"]], ids=lambda s: s[0]
)
def test_an_adapter_trained_with_quantize_merges_into_those_weights(scheme, half, tmp_path):
    adapter, small = tmp_path / "adapter", tmp_path / "small"
    flags = ("--quantize", *scheme, "--learning-rate", 1e-3)
    after = train(half, tmp_path / "longer", *flags, "--steps", 4)[-1]
    train(half, adapter, *flags, "--steps", 3)
    run("compress", half, "--scheme", *scheme, "--output", small)
    for base in (half, small):
        ask = ("merge", base, "--adapter", adapter, "--save-dtype", "float32", "--overwrite")
        run(*ask, "--output", tmp_path / "out")
        assert loss_of(load(tmp_path / "out")) == pytest.approx(after, abs=1e-3)


def test_an_adapter_is_merged_only_into_the_weights_that_it_was_trained_on(half, tmp_path):
    small, adapter = tmp_path / "small", tmp_path / "adapter"
    run("compress", half, "--scheme", *W4, "--output", small)
    other = make_model(tmp_path / "other", seed=1)
    ask = ("--adapter", adapter, "--output", tmp_path / "out", "--overwrite")
    for trained_on, merged_into in [(small, half), (half, small), (half, other)]:
        train(trained_on, adapter, "--steps", 1, "--overwrite")
        said = run("merge", merged_into, *ask, status=2).stderr
        assert trained_on.name in said and "--force" in said
        run("merge", merged_into, *ask, "--force")
    load(half).save_pretrained(tmp_path / "copy", max_shard_size="200KB")
    run("merge", tmp_path / "copy", *ask)


def test_an_adapters_weights_for_a_vision_encoder_are_merged_and_kept(tmp_path):
    folder = make_wrapped(tmp_path / "model", "llava", "llama")
    adapter = random_adapter(folder, tmp_path / "adapter")
    run("merge", folder, "--adapter", adapter, "--output", tmp_path / "merged")
    expected = with_adapter(load(folder), adapter).merge_and_unload()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), expected.state_dict())

    finetune(folder, tmp_path / "further", "--adapter", adapter, "--steps", 1)
    old, new = (
        load_file(at / "adapter_model.safetensors") for at in (adapter, tmp_path / "further")
    )
    vision = [name for name in old if "vision" in name]
    assert vision and all(old[name].equal(new[name]) for name in vision)


TRAINING_0_1_0 = ("training/checkpoint-2/training_state.json", "run")
CALIBRATION_0_1_0 = ("calibration/workshop/state.json", "identity")


def as_format_1(path, example, section, drop=(), **changes):
    """Format 1 had the same fields in the same order, under the names of the stored example."""
    state, names = json.loads(path.read_text()), json.loads((STORED / example).read_text())[section]
    assert (
        state["format_version"] == 2
        and set(drop) <= set(state)
        and set(changes) <= set(state["identity"])
    )
    values = (state.pop("identity") | changes).values()
    state |= {"format_version": 1, section: dict(zip(names, values, strict=True))}
    path.write_text(json.dumps({key: state[key] for key in state if key not in drop}))


def test_a_later_state_of_format_1_is_compared_in_full(llama, tmp_path):
    whole = finetune(llama, tmp_path / "whole", "--steps", 4)
    output, ask = tmp_path / "out", ("--steps", 4, "--resume")
    finetune(llama, output, "--steps", 2, "--save-every", 2)
    as_format_1(output / "checkpoint-2/training_state.json", *TRAINING_0_1_0)
    assert "other rows" in refusal(llama, output, *ask, "--max-seq-length", 20)
    assert "global batch size" in refusal(llama, output, *ask, "--batch", 2)
    rest = finetune(llama, output, *ask)
    assert [step["loss"] for step in rest] == [step["loss"] for step in whole[2:]]


def test_training_that_the_first_release_saved_resumes_with_a_notice(llama, tmp_path):
    whole = finetune(llama, tmp_path / "whole", "--steps", 4)
    finetune(llama, tmp_path / "out", "--steps", 2, "--save-every", 2)
    # That release wrote neither of these keys, and its digest was of other tokens.
    state = tmp_path / "out/checkpoint-2/training_state.json"
    as_format_1(state, *TRAINING_0_1_0, ["rows_read", "temporary"], rows="0" * 64)
    assert "--seed" in refusal(llama, tmp_path / "out", "--resume", "--seed", 1)
    ask = ("--dataset", tmp_path / "rows.jsonl", "--output", tmp_path / "out", "--steps", 4)
    killing = {"LD_PRELOAD": BIN / "libkill_points.so", "KILL_POINT": 1}
    run("finetune", llama, *ask, "--resume", env=killing, status=-9)
    done = run("finetune", llama, *ask, "--resume", "--json")
    assert "corrected tokens" in done.stderr
    losses = [json.loads(line)["loss"] for line in done.stdout.splitlines()]
    assert losses == [step["loss"] for step in whole[2:]]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_calibration_that_the_first_release_saved_keeps_its_blocks(family, tmp_path):
    model, output = make_model(tmp_path / "model", family), tmp_path / "out"
    job = ("compress", model, "--scheme", *W4, "--no-shuffle", "--dataset", tmp_path / "data.jsonl")
    dataset(tmp_path, [ids[1:] for ids in SAMPLES])
    run(*job, "--output", tmp_path / "whole")
    state = tmp_path / ".out.shardfit-partial/.workshop/state.json"
    preload = {**os.environ, "LD_PRELOAD": str(BIN / "libkill_points.so")}
    for point in count(1):
        line = command(*job, "--output", output, "--overwrite")
        subprocess.run(line, env=preload | {"KILL_POINT": str(point)}, capture_output=True)
        if state.exists() and json.loads(state.read_text())["blocks"] == 2:
            break
        shutil.rmtree(state.parents[1])
    as_format_1(state, *CALIBRATION_0_1_0, calibration_samples="0" * 64)
    (state.parents[1] / "secrets.env").write_text("That release copied every file.")

    dataset(tmp_path)
    assert "corrected tokens" in run(*job, "--output", output, "--resume").stderr
    assert not (output / "secrets.env").exists()
    old, new = (load_file(at / "model.safetensors") for at in (tmp_path / "whole", output))
    assert all(old[name].equal(new[name]) for name in old if ".layers.1." in name)
    assert not all(old[name].equal(new[name]) for name in old if ".layers.3." in name)
    assert divergence(model, output) < 1.5 * divergence(model, tmp_path / "whole")


TURNS = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture
def base_model(tmp_path):
    """Its template ends a turn with a token that its configs do not know."""
    folder = make_model(tmp_path / "base", eos_token_id=0)
    words = ["<eos>", "<user>", "<assistant>", "<end>", "ping", "pong"]
    core = Tokenizer(BPE({word: index for index, word in enumerate(words)}, [], ignore_merges=True))
    core.add_special_tokens(words[:4])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    tokenizer.chat_template = TURNS
    tokenizer.save_pretrained(folder)
    return folder


def answer_of(folder):
    chat = [{"role": "user", "content": "ping"}]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=6, do_sample=False)
    return tokenizer.convert_ids_to_tokens(ids[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize("full", [True, False], ids=["full", "merged"])
def test_a_base_model_that_is_trained_on_chats_stops_after_its_turn(full, base_model, tmp_path):
    rows = write_rows(tmp_path / "chats.jsonl", [{"prompt": "ping", "completion": "pong"}])
    ask = ("finetune", base_model, "--dataset", rows, "--steps", 20, "--learning-rate", 3e-3)
    if full:
        run(*ask, "--full", "--output", tmp_path / "out")
    else:
        run(*ask, "--output", tmp_path / "adapter")
        run("merge", base_model, "--adapter", tmp_path / "adapter", "--output", tmp_path / "out")
    assert answer_of(tmp_path / "out") == ["pong", "<end>"]
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "out" / name).read_text())["eos_token_id"] == [3, 0]


@pytest.mark.parametrize("in_a_file", [True, False], ids=["jinja", "tokenizer_config"])
def test_an_adapters_own_template_goes_into_what_is_made_of_it(in_a_file, base_model, tmp_path):
    adapter, template = random_adapter(base_model, tmp_path / "adapter"), "<eos>" + TURNS
    tokenizer = AutoTokenizer.from_pretrained(base_model, eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(adapter)
    if not in_a_file:
        (adapter / "chat_template.jinja").unlink()
        edit_json(adapter / "tokenizer_config.json", chat_template=template)
    finetune(base_model, tmp_path / "further", "--adapter", adapter, "--steps", 1)
    for source in (adapter, tmp_path / "further"):
        run("merge", base_model, "--adapter", source, "--output", tmp_path / "out", "--overwrite")
        assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
        assert load(tmp_path / "out").generation_config.eos_token_id == [3, 0]


def test_plain_text_is_not_left_out_or_mistaken_in_silence(base_model, tmp_path):
    text = tmp_path / "data.txt"
    ask = ("finetune", base_model, "--dataset", text, "--output", tmp_path / "out")
    text.write_text('{"text": "ping"}\n')
    assert ".jsonl" in run(*ask, status=2).stderr
    text.write_text("ping<end>" * 5)
    assert "the last 2 tokens" in run(*ask, "--max-seq-length", 4).stderr
