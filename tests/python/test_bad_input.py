"""Each mistake gets its exit status and a message that names the cause."""

import json
import resource

import pytest
import torch
from program import run, run_json, write_rows
from tiny import edit_weights, make_model

UP = "model.layers.2.mlp.up_proj.weight"


def logits(folder, scratch, *flags, **options):
    return run(
        "logits", folder, "--tokens", "1,2,3", "--output", scratch / "out", *flags, **options
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), f"lacks the tensor '{UP}'"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), f"'{UP}' has the shape [64, 128]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"'{UP}' is I8"),
        (lambda t: t.update(extra=torch.ones(1)), "'extra' has no place"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, own_llama, tmp_path):
    edit_weights(own_llama, change)
    assert message in logits(own_llama, tmp_path, status=2).stderr


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_truncated_file_is_named(name, own_llama):
    path = own_llama / name
    path.write_bytes(path.read_bytes()[:-10])
    assert (
        name
        in run("generate", own_llama, "--input", "-", stdin='{"input_ids": [1]}', status=2).stderr
    )


def test_a_missing_shard_is_named(tmp_path):
    folder = make_model(tmp_path / "model", shard_size="200KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in logits(folder, tmp_path, status=2).stderr


@pytest.mark.parametrize("tensor", [UP, "model.layers.0.self_attn.k_proj.weight", "lm_head.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_never_become_a_token(tensor, value, own_llama, tmp_path):
    edit_weights(own_llama, lambda tensors: tensors[tensor][3, 3].fill_(value))
    for cache in ("f32", 16, 8):
        ask = ["generate", own_llama, "--input", "-", "--kv-cache", cache]
        result = run_json(*ask, stdin='{"input_ids": [1, 2]}', status=4)
        assert f"not finite: tensor '{tensor}'" in result["error"]
    logits(own_llama, tmp_path, status=4)
    assert [path.name for path in tmp_path.iterdir()] == [own_llama.name]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (
            {"input_ids": [1] * 600},
            [],
            "600 tokens, which leaves no room to answer in a context of 512",
        ),
        ({"input_ids": [1] * 20}, ["--context", 16], "context of 16"),
        ({"input_ids": [256]}, [], "line 2 has the token id 256"),
        ({"input_ids": []}, [], "line 2 has no tokens"),
        ({"text": "hello"}, [], "tokenizer.json"),
        ({"input_ids": [1]}, ["--temperature", -1], "--temperature"),
        ({"input_ids": [1]}, ["--max-new-tokens", "many"], "--max-new-tokens: 'many'"),
        ({"input_ids": [1]}, ["--max-memory", "cpu=lots"], "'lots' is not a size"),
        ({"input_ids": [1]}, ["--max-memory", "8GiB"], "DEVICE=SIZE"),
        ({"input_ids": [1]}, ["--context", 1 << 25], "16777216"),
        ({"input_ids": [1]}, ["--kv-cache", 4], "f32, 16, 8"),
        ({"input_ids": [1]}, ["--prompt", "Hi"], "--prompt"),
        ({"input_ids": [1]}, ["--frobnicate"], "--frobnicate"),
    ],
)
def test_bad_rows_and_flags_are_refused_before_any_output(row, flags, message, llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1]}, row])
    done = run("generate", llama, "--input", rows, *flags, status=2)
    assert message in done.stderr
    assert done.stdout == ""


def test_an_empty_value_does_not_swallow_the_next_flag(smollm2):
    assert run_json("tokenize", smollm2, "--raw", "--prompt=")["token_ids"] == []


def test_usage():
    assert "'frob' is not a command" in run("frob", "model", status=2).stderr
    assert "generate" in run(status=2).stderr
    assert "--max-memory" in run("generate", "--help").stdout
    assert run("--version").stdout.startswith("shardfit ")


def test_an_output_is_kept_unless_overwriting_succeeds(llama, tmp_path):
    (tmp_path / "out").write_text("precious")
    assert "--overwrite" in logits(llama, tmp_path, status=2).stderr

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert (
        "cannot write"
        in logits(llama, tmp_path, "--overwrite", status=1, preexec_fn=fill_disk).stderr
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("name", "size", "limit"),
    [
        ("config.json", 33 << 20, "32.0 MiB"),
        ("model.safetensors.index.json", 257 << 20, "256.0 MiB"),
    ],
)
def test_a_file_past_its_limit_is_refused(name, size, limit, own_llama):
    with open(own_llama / name, "ab") as file:
        file.truncate(size)
    assert limit in run("plan", own_llama, status=2).stderr


def test_an_index_of_too_many_tensors_is_refused(own_llama):
    index = {"weight_map": dict.fromkeys(range(2_000_001), "model.safetensors")}
    (own_llama / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "limit of 2000000 tensors" in run("plan", own_llama, status=2).stderr


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_a_file_saved_as_utf_16_is_told_so(name, own_llama):
    (own_llama / name).write_text('{"a": "b"}', encoding="utf-16")
    job = ("tokenize", "--prompt", "a") if name == "tokenizer.json" else ("plan",)
    said = run(*job, own_llama, status=2).stderr
    assert name in said and "UTF-8" in said


def test_a_valid_index_is_not_blamed_for_a_lack_of_memory(own_llama):
    index = json.dumps({"weight_map": {"a": "a.safetensors"}})
    (own_llama / "model.safetensors.index.json").write_text(index + " " * (64 << 20))
    capped = ("prlimit", f"--as={512 << 20}")
    assert "out of memory" in run("plan", own_llama, status=1, launcher=capped).stderr
