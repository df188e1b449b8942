"""The folders that `compress` reads and writes, and its bad input."""

import resource
import shutil
import subprocess
import time

import pytest
import torch
from mock_hub import MockHub
from program import command, run, run_json
from test_memory import MIB, peak_of
from tiny import edit_json, edit_weights, make_model

W4 = ("--scheme", "W4A16")


def files_of(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def compressed(model, output, *flags, **options):
    run("compress", model, "--output", output, *W4, *flags, **options)
    return files_of(output)


def refusal(model, output, *flags):
    return run("compress", model, "--output", output, *flags, status=2).stderr


def add_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def test_bytes_do_not_depend_on_the_placement(tmp_path):
    base = make_model(tmp_path / "base", intermediate_size=10000, num_hidden_layers=1)
    one = compressed(base, tmp_path / "one", "--devices", "cpu", "--threads", 1)
    two = ["--devices", "cpu:0,cpu:1", "--device-map", "balanced", "--threads", 5]
    assert compressed(base, tmp_path / "two", *two) == one

    asked = ["compress", base, "--output", tmp_path / "tight", *W4, "--max-memory", "cpu=64KiB"]
    cure = run_json(*asked, status=3)["suggestions"][0]["flags"]
    run(*asked, *cure)
    assert files_of(tmp_path / "tight") == one


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: "_fsdp_wrapped_module." + name,
        lambda name: name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
        lambda name: name + "._fsdp_wrapped_module",
        lambda name: "module._orig_mod." + name,
    ],
)
def test_wrapped_names_give_the_same_bytes(llama, own_llama, tmp_path, wrap):
    def rename(tensors):
        tensors.update({wrap(name): tensors.pop(name) for name in list(tensors)})

    edit_weights(own_llama, rename)
    kept = "model.layers.1.mlp.down_proj"
    clean = compressed(llama, tmp_path / "clean", "--ignore", kept)
    assert compressed(own_llama, tmp_path / "wrapped", "--ignore", wrap(kept)) == clean


def test_side_files_are_copied_from_a_folder_or_a_hub(own_llama, tmp_path):
    usual = {"tokenizer.json": b"{}", "chat_template.jinja": b"\xef\xbb\xbfa\r\n", "LICENSE": b"x"}
    rare = {"README.md": b"card", "additional_chat_templates/tools.jinja": b"b"}
    add_files(own_llama, {**usual, **rare, "pytorch_model.bin": b"", "original/a.json": b""})
    local = compressed(own_llama, tmp_path / "a/b")
    written = {"config.json", "generation_config.json", "model.safetensors"}
    assert {name: local[name] for name in local.keys() - written} == {**usual, **rare}
    with MockHub() as hub:
        hub.add("team/model", own_llama)
        remote = compressed("team/model", tmp_path / "remote", env=hub.env(tmp_path / "cache"))
    assert {**remote, **rare} == local


def test_overwrite_replaces_only_the_model(llama, own_llama, tmp_path):
    add_files(own_llama, {"README.md": b"card", "train.py": b"theirs"})
    output = tmp_path / "out"
    compressed(llama, output, "--max-shard-size", "50KB")
    mine = {
        "README.md": b"mine",
        "train.py": b"mine",
        "runs/1.txt": b"log",
        "other.safetensors": b"other",
    }
    add_files(output, {**mine, "chat_template.jinja": b"of the old model"})
    before = files_of(output)
    assert "--overwrite" in refusal(own_llama, output, *W4)
    assert files_of(output) == before
    fresh = compressed(own_llama, tmp_path / "fresh")
    assert compressed(own_llama, output, "--overwrite") == {**fresh, **mine}

    no_model = {"vocab.txt": b"words to learn"}
    add_files(tmp_path / "notes", no_model)
    assert compressed(own_llama, tmp_path / "notes", "--overwrite") == {**fresh, **no_model}


def test_overwrite_leaves_nothing_of_an_old_model_in_force(own_llama, tmp_path):
    add_files(own_llama, {"modeling_x.py": b"code"})
    fresh = compressed(own_llama, tmp_path / "fresh")
    old = dict.fromkeys(["pytorch_model.bin", "config.json", "chat_template.jinja"], b"old")
    add_files(tmp_path / "out", old)
    assert compressed(own_llama, tmp_path / "out", "--overwrite") == fresh

    # A folder in the way of a file fails the replacement when it is half done.
    (tmp_path / "out/modeling_x.py").unlink()
    add_files(tmp_path / "out", {"adapter_config.json": b"{}", "modeling_x.py/mine": b"mine"})
    assert "holds an adapter" in refusal(own_llama, tmp_path / "out", *W4, "--overwrite")
    (tmp_path / "out/adapter_config.json").unlink()
    before = files_of(tmp_path / "out")
    assert "modeling_x.py" in refusal(
        own_llama, tmp_path / "out", "--scheme", "W8A8", "--overwrite"
    )
    assert files_of(tmp_path / "out") == before


def test_flags_without_effect_are_warned_of(llama, tmp_path):
    flags = ["--kv-cache", 8, "--quantize-head", "W8A16", "--ignore", "lm_head"]
    said = run("compress", llama, "--output", tmp_path / "out", *W4, *flags).stderr
    assert "--kv-cache has no effect" in said and "--quantize-head has no effect" in said


def test_codes_without_a_scale_are_not_copied_through(own_llama, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(own_llama, lambda t: t.update({name: t[name].to(torch.float8_e4m3fn)}))
    assert name in refusal(own_llama, tmp_path / "out", *W4)


def test_scales_that_contradict_their_codes_are_named(llama, tmp_path):
    compressed(llama, tmp_path / "out")
    scale = "model.layers.0.mlp.up_proj.weight_scale"
    edit_weights(tmp_path / "out", lambda t: t.update({scale: t[scale].to(torch.uint8)}))
    assert scale in run("plan", tmp_path / "out", status=2).stderr
    edit_weights(tmp_path / "out", lambda t: t.pop(scale.replace("scale", "packed")))
    assert scale in run("inspect", tmp_path / "out", status=2).stderr


def test_the_source_is_never_overwritten(own_llama, tmp_path):
    before = files_of(own_llama)
    (tmp_path / "link").symlink_to(own_llama)
    links = tmp_path / "links"
    links.mkdir()
    for name in before:
        (links / name).symlink_to(own_llama / name)
    for model, output in [
        (own_llama, own_llama),
        (own_llama, tmp_path / "link"),
        (own_llama, tmp_path),
        (links, own_llama),
    ]:
        assert "holds the model that is being read" in refusal(model, output, *W4, "--overwrite")
    assert "no folder" in refusal(own_llama, own_llama / "config.json", *W4, "--overwrite")
    assert files_of(own_llama) == before


def test_a_killed_run_leaves_nothing_that_looks_finished(smollm2, tmp_path):
    flags = ["compress", smollm2, "--output", tmp_path / "out", *W4]
    with subprocess.Popen(command(*flags, "--threads", 1), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/model.safetensors")):
            time.sleep(0.001)
        process.kill()
    (left,) = tmp_path.iterdir()
    assert left.name.startswith(".") and not (left / "config.json").exists()

    peak, _ = peak_of(*flags, "--threads", 2)
    assert peak < 24 * MIB  # The embedding alone has 54 MiB.
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    answer = run("generate", tmp_path / "out", "--prompt", "What is the capital of France?")
    assert "Paris" in answer.stdout


def test_a_failed_write_keeps_the_old_model(llama, tmp_path):
    before = compressed(llama, tmp_path / "out")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert compressed(llama, tmp_path / "out", "--overwrite", status=1, preexec_fn=limit) == before


@pytest.mark.parametrize("value", ["nan", "-inf"])
@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.norm.weight"])
def test_weights_that_are_not_finite(own_llama, tmp_path, name, value):
    edit_weights(own_llama, lambda tensors: tensors[name].view(-1)[-3].fill_(float(value)))
    for scheme in ["W4A16", "FP8_BLOCK", "NVFP4A16"]:
        assert name in refusal(own_llama, tmp_path / "out", "--scheme", scheme)
    assert list(tmp_path.iterdir()) == [own_llama]
    assert name in run("inspect", own_llama, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "give --scheme"),
        ("--scheme W4", "W4A16_ASYM"),
        ("--scheme fp8", "needs calibration data"),
        ("--scheme W7A16", "W7A16"),
        ("--scheme W4A16 --quantize W8A16", "different schemes"),
        ("--scheme W4A16 --method awq", "'awq'"),
        ("--recipe a.yaml", "a.yaml"),
        ("--recipe a.yaml --scheme W4A16", "--scheme cannot go with --recipe"),
        ("--fit 1GB --scheme W4A16", "--fit chooses"),
        ("--fit 1KB", "even with 2 bits"),
        ("--scheme W4A16 --dataset a.txt", "a.txt"),
        ("--sparsity 4:2", "N:M"),
        ("--sparsity 1:3", "groups of 3"),
        ("--sparsity 0.5 --method gptq", "need a --scheme"),
        ("--prune-method wanda", "needs --sparsity"),
        ("--scheme W8A8 --smoothing 2", "from 0 to 1"),
        ("--sparsity 0.5 --num-calibration-samples 0", "--num-calibration-samples"),
        ("--scheme W4A16 --group-size 0", "--group-size"),
        ("--scheme W4A16 --group-size 3", "--group-size"),
        ("--scheme MXFP4A16 --group-size 64", "fixed size"),
        ("--scheme W4A16 --format fp8", "only FP8_BLOCK"),
        ("--format mxfp4", "gpt_oss"),
        ("--scheme W4A16 --ignore re:(", "no regular expression"),
        ("--scheme W4A16 --ignore re:.*", "no layer left"),
        ("--scheme W4A16 --max-shard-size big", "--max-shard-size"),
        ("--scheme W4A16 --devices gpu", "not a device"),
    ],
)
def test_bad_flags(llama, tmp_path, flags, said):
    assert said in refusal(llama, tmp_path / "out", *flags.split())
    assert not list(tmp_path.iterdir())


def test_a_quantized_model_is_refused(llama, tmp_path):
    compressed(llama, tmp_path / "once")
    assert "quantization_config" in refusal(tmp_path / "once", tmp_path / "twice", *W4)
    bare = shutil.copytree(tmp_path / "once", tmp_path / "bare")
    edit_json(bare / "config.json", drop=["quantization_config"])
    assert "weight_packed" in refusal(bare, tmp_path / "twice", *W4)
