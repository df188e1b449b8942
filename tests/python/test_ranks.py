"""Ranks give the logits of transformers, for every family and encoding, and on any number."""

import re

import pytest
import torch
from families import SETTINGS, TOLERANCE, make_family, size_of
from launchers import mpirun, two_hosts
from program import SHIM, run, run_json, run_rows, write_rows
from quantized import (
    SMALL,
    TOKENS,
    awq,
    by_llm_compressor,
    fp8_blocks,
    gptq,
    older_packed,
    pack_gpt_oss,
    rewrite,
    upstream_logits,
)
from tiny import (
    FLOAT,
    edit_weights,
    largest_error,
    load,
    make_model,
    mean_kl,
    our_logits,
    their_greedy,
    their_logits,
)

COUNTS = (2, 3, 4, 8)
CHECKPOINT = ("--activations", "checkpoint")


def check(folder, expected, scratch, *flags, **options):
    ours = our_logits(folder, TOKENS, scratch, *FLOAT, "--prefill", 30, *flags, **options)
    assert largest_error(ours, expected) < TOLERANCE, flags
    return ours


def check_on_any_ranks(folder, expected, scratch, *flags):
    for count in COUNTS:
        threads = check(folder, expected, scratch, "--tp", count, "--threads", 1, *flags)
        processes = check(
            folder, expected, scratch, "--tp", count, "--threads", 1, *flags, launcher=mpirun(count)
        )
        assert torch.equal(threads, processes)
    check(folder, expected, scratch, "--tp", 3, "--pp", 2, "--devices", "reference", *flags)
    three = ("--tp", 3, "--context", len(TOKENS), *flags)
    # A first budget of nothing shows the least that will do, with all weights on disk.
    refused = run_json("plan", folder, *three, *FLOAT, "--max-memory", "cpu=0", status=3)
    least = max(device["total_bytes"] for device in refused["devices"])
    check(folder, expected, scratch, *three, "--max-memory", f"cpu={3 * (least + 30000)}")


def ranges(folder, axis, *flags):
    return [rank[axis] for rank in run_json("plan", folder, *flags)["tensor_parallel"]["ranks"]]


def sizes(folder, axis, *flags):
    return [to - start for start, to in ranges(folder, axis, *flags)]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", *SETTINGS])
def test_every_family(family, tmp_path):
    folder = make_family(tmp_path / "model", family)
    expected = their_logits(load(folder), TOKENS)
    check_on_any_ranks(folder, expected, tmp_path)
    check(folder, expected, tmp_path, "--tp", 3, "--tp-plan", "detect")
    check(folder, expected, tmp_path, "--pp", 4)
    check(folder, expected, tmp_path, "--tp", 2, "--pp", 2, launcher=mpirun(4))
    check(folder, expected, tmp_path, "--tp", 2, env=SHIM)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_a_tied_head(dtype, tmp_path):
    folder = make_model(tmp_path / "model", dtype=dtype, tie_word_embeddings=True, vocab_size=301)
    check_on_any_ranks(folder, their_logits(load(folder), TOKENS), tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), **SMALL)


def fp8(block):
    return fp8_blocks(block), {"quant_method": "fp8", "weight_block_size": block}


ENCODINGS = {
    "fp8 blocks": fp8([128, 128]),
    "fp8 by tensor": fp8(None),
    "gptq": gptq(),
    "gptq of 3 bits": gptq(bits=3, group_size=64),
    "gptq in act order": gptq(desc_act=True),
    "awq": awq(),
    "packed with zero points": older_packed(3, "0.18.0"),
    "packed in whole fields": older_packed(2, "0.9.0"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding(encoding, base, tmp_path):
    folder, model = rewrite(base, tmp_path / "model", *ENCODINGS[encoding])
    expected = their_logits(model, TOKENS)
    check_on_any_ranks(folder, expected, tmp_path)
    assert mean_kl(expected, our_logits(folder, TOKENS, tmp_path, "--tp", 3)) < 2e-3


@pytest.mark.parametrize("scheme", ["W4A16", "W8A16", "MXFP4A16", "MXFP8A16", "FP8_DYNAMIC"])
def test_what_llm_compressor_writes(scheme, base, tmp_path):
    folder = by_llm_compressor(base, tmp_path / "model", scheme=scheme, ignore=[])
    check_on_any_ranks(folder, upstream_logits(folder), tmp_path)


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "FP8_BLOCK", "FP8_DYNAMIC", "NVFP4A16"])
def test_quantizing_on_load_gives_the_weights_of_one_rank(scheme, base, tmp_path):
    flags = ("--quantize", scheme, "--quantize-head", "W8A16")
    check_on_any_ranks(base, our_logits(base, TOKENS, tmp_path, *FLOAT, *flags), tmp_path, *flags)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8"])
def test_activations_are_rounded_as_on_one_rank(scheme, base, tmp_path):
    folder = by_llm_compressor(base, tmp_path / "model", scheme=scheme)
    exact, rounded = upstream_logits(folder), upstream_logits(folder, rounded=True)
    for count in (2, 3):
        ours = our_logits(folder, TOKENS, tmp_path, *CHECKPOINT, "--tp", count)
        assert mean_kl(rounded, ours) < mean_kl(rounded, exact) / 4


@pytest.mark.parametrize("encoding", ["gptq", "gptq in act order", "awq"])
@pytest.mark.parametrize("family", ["mixtral", "phi3"])
def test_quantized_experts_and_fused_projections(family, encoding, tmp_path):
    plain = make_family(tmp_path / "plain", family, num_hidden_layers=2)
    folder, model = rewrite(plain, tmp_path / "model", *ENCODINGS[encoding])
    check_on_any_ranks(folder, their_logits(model, TOKENS), tmp_path)


def test_gpt_oss_in_mxfp4(tmp_path):
    folder = make_family(tmp_path / "model", "gpt_oss", num_hidden_layers=2, intermediate_size=96)
    check_on_any_ranks(folder, their_logits(pack_gpt_oss(folder), TOKENS), tmp_path)
    assert sizes(folder, "ffn", "--tp", 2) == [64, 32]


def test_across_two_network_namespaces(llama, tmp_path):
    expected = their_logits(load(llama), TOKENS)
    check(llama, expected, tmp_path, "--tp", 2, launcher=two_hosts(tmp_path, 1))
    check(llama, expected, tmp_path, "--tp", 2, "--pp", 2, launcher=two_hosts(tmp_path, 2))
    check(llama, expected, tmp_path, "--tp", 8, launcher=two_hosts(tmp_path, 4))
    plan = run_json("plan", llama, "--tp", "auto", launcher=two_hosts(tmp_path, 2))
    assert [(d["host"], d["name"]) for d in plan["devices"]] == [
        (host, name) for host in ("near", "far") for name in ("cpu:0", "cpu:1")
    ]


def test_a_real_model_on_three_ranks(smollm2, tmp_path):
    tokens = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198] * 20
    expected = their_logits(load(smollm2), tokens)
    for launcher in ((), mpirun(5)):
        count = ("--tp", 5 if launcher else 3)
        ours = our_logits(smollm2, tokens, tmp_path, *FLOAT, *count, launcher=launcher)
        assert largest_error(ours, expected) < TOLERANCE


@pytest.mark.parametrize("launcher", [(), mpirun(4)], ids=["threads", "mpi"])
def test_batches_generate_what_transformers_does_and_only_rank_0_prints(launcher, tmp_path):
    folder = make_family(tmp_path / "model", "gemma3_text")
    prompts = [TOKENS[:35], TOKENS[:20], TOKENS[5:9], TOKENS[:35]]
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids} for ids in prompts])
    flags = ("--input", rows, "--max-new-tokens", 12, *FLOAT, "--batch", 3, "--tp", 2, "--pp", 2)
    answers = run_rows("generate", folder, *flags, launcher=launcher)
    model = load(folder)
    assert [row["token_ids"] for row in answers] == [their_greedy(model, p, 12) for p in prompts]
    assert run("generate", folder, *flags, launcher=launcher).stderr.count("warning:") == 1


def test_four_ranks_share_two_kv_heads_and_budget_the_copies(llama):
    assert ranges(llama, "query_heads", "--tp", 4) == [[0, 1], [1, 2], [2, 3], [3, 4]]
    assert ranges(llama, "kv_heads", "--tp", 4) == [[0, 1], [0, 1], [1, 2], [1, 2]]
    [whole] = run_json("plan", llama)["devices"]
    kv_head, norms = 4 * 2 * 16 * 64 * 4, 9 * 64 * 4
    for device in run_json("plan", llama, "--tp", 4)["devices"]:
        assert device["kv_cache_bytes"] == whole["kv_cache_bytes"] / 2
        cut = whole["weights_bytes"] - 2 * kv_head - norms
        assert device["weights_bytes"] == cut / 4 + kv_head + norms


def test_28_heads_in_uneven_shares(tmp_path):
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 224}
    folder = make_model(tmp_path / "model", "qwen2", num_hidden_layers=2, **heads)
    assert sizes(folder, "query_heads", "--tp", 3) == [14, 7, 7]
    assert sizes(folder, "query_heads", "--tp", 8) == [4, 3] * 4
    assert ranges(folder, "kv_heads", "--tp", 8) == [[i // 2, i // 2 + 1] for i in range(8)]
    check_on_any_ranks(folder, their_logits(load(folder), TOKENS), tmp_path)


def test_block_fp8_is_sharded_between_blocks(tmp_path):
    plain = make_model(tmp_path / "plain", **{**SMALL, "intermediate_size": 768})
    folder, model = rewrite(plain, tmp_path / "model", *ENCODINGS["fp8 blocks"])
    assert sizes(folder, "ffn", "--tp", 4) == [256, 256, 128, 128]
    check(folder, their_logits(model, TOKENS), tmp_path, "--tp", 4)


def test_biases_are_added_once(tmp_path):
    folder = make_model(tmp_path / "model", attention_bias=True, mlp_bias=True)
    check_on_any_ranks(folder, their_logits(load(folder), TOKENS), tmp_path)


def test_each_part_of_a_fused_weight_is_sharded_on_its_own(tmp_path):
    folder = make_family(tmp_path / "model", "phi3")
    assert ranges(folder, "query_heads", "--tp", 2) == [[0, 2], [2, 4]]
    assert ranges(folder, "ffn", "--tp", 2) == [[0, 64], [64, 128]]


def test_a_rank_reads_only_its_slice(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_key_value_heads": 4}
    folder = make_model(tmp_path / "model", vocab_size=2048, **shape)
    # A shell's count takes in those of the children that it has waited for.
    counted = ["sh", "-c", '"$@"; grep rchar /proc/$$/io', "sh"]
    flags = ("--tokens", "1,2", "--output", tmp_path / "out", "--tp", 4)
    report = run("logits", folder, *flags, launcher=[*mpirun(4), *counted]).stdout
    shares = [int(count) / size_of(folder) for count in re.findall(r"rchar: (\d+)", report)]
    assert shares == [pytest.approx(0.26, abs=0.015)] * 4


def test_a_weight_that_is_not_finite_is_named_whichever_rank_has_it(own_llama, tmp_path):
    name = "model.layers.3.mlp.up_proj.weight"
    edit_weights(own_llama, lambda tensors: tensors[name][-1].fill_(torch.nan))
    flags = ("--tokens", "1,2", "--output", tmp_path / "out", "--tp", 2, "--pp", 2)
    assert name in run("logits", own_llama, *flags, status=4).stderr
