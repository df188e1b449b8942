"""plan for families that cannot be run, against what transformers and accelerate make of them."""

import json
import math
import shutil

import pytest
import torch
from accelerate.utils import check_device_map
from hollow import DEEPSEEK_V3, Tensor, write_hollow, write_shard
from mock_hub import MockHub
from program import run, run_json
from safetensors.torch import save_file
from tiny import FLOAT, SHAPE, edit_json, edit_weights, some_tokens
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
)
from transformers.core_model_loading import revert_weight_conversion

# accelerate warns of the key of a buffer outside all modules, and refuses a map without it.
pytestmark = pytest.mark.filterwarnings("ignore:The following device_map keys")

CONTEXT = 32
ROOMY = ["--max-memory", "cpu=1GiB", "--context", CONTEXT, "--threads", 1]
TOKENS = torch.tensor([some_tokens(CONTEXT)])
COMMON = {key: SHAPE[key] for key in SHAPE if key not in ("num_key_value_heads", "eos_token_id")}
TIED = {"tie_word_embeddings": True}
LATENT = {
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 1,
    "topk_group": 1,
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 8,
}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_decoder_layers": 3}
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 128}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "patch_size": 4}
PALIGEMMA = {
    "text_config": {**SHAPE, **TIED, "model_type": "gemma", "head_dim": 16},
    "vision_config": {**VISION, "image_size": 8, "num_attention_heads": 2, "projection_dim": 64},
}
FAMILIES = {
    "deepseek_v2": (AutoModelForCausalLM, {**COMMON, **LATENT, **EXPERTS}),
    "qwen2_moe": (
        AutoModelForCausalLM,
        {**SHAPE, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 32},
    ),
    "gpt_neox_japanese": (AutoModelForCausalLM, COMMON),
    "opt": (AutoModelForCausalLM, {**COMMON, **TIED, "ffn_dim": 128, "word_embed_proj_dim": 32}),
    "falcon": (AutoModelForCausalLM, {**COMMON, **TIED}),
    "gemma4_text": (AutoModelForCausalLM, {**SHAPE, **TIED, **GEMMA4}),
    "mamba": (AutoModelForCausalLM, {**COMMON, **TIED}),
    "t5": (AutoModelForSeq2SeqLM, {**T5, "num_heads": 4, "vocab_size": 256}),
    "bart": (AutoModelForSeq2SeqLM, {**COMMON, **TIED, **BART, "encoder_ffn_dim": 128}),
    "bert": (AutoModelForMaskedLM, {**COMMON, **TIED}),
    "paligemma": (AutoModelForImageTextToText, PALIGEMMA),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder and its model, each made once."""
    made = {}

    def get(family):
        if family not in made:
            loader, settings = FAMILIES[family]
            torch.manual_seed(0)
            model = loader.from_config(AutoConfig.for_model(family, **settings)).eval()
            made[family] = tmp_path_factory.mktemp(family), model
            model.save_pretrained(made[family][0])
        return made[family]

    return get


@pytest.fixture
def unrunnable(saved, tmp_path):
    return shutil.copytree(saved("gpt_neox_japanese")[0], tmp_path / "unrunnable")


def plan_and_map(folder, scratch, *flags):
    export = ("--export-device-map", scratch / "map.json", "--overwrite")
    plan = run_json("plan", folder, *flags, *export)
    return plan, json.loads((scratch / "map.json").read_text())


def total(plan, field):
    return sum(device[field] for device in plan["devices"])


def bytes_by_store(model, device_map):
    """Of the tensors that transformers has in memory, tied ones once in each store."""
    stores = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        (store,) = (to for key, to in device_map.items() if f"{name}.".startswith(f"{key}."))
        stores.setdefault(store, {})[id(tensor)] = tensor.nbytes
    return {store: sum(tensors.values()) for store, tensors in stores.items()}


def assert_exact(plan, model):
    ours = {device["name"]: device["weights_bytes"] for device in plan["devices"]}
    ours["disk"] = plan["offloaded_bytes"]
    theirs = bytes_by_store(model, plan["device_map"])
    assert {store: size for store, size in ours.items() if size} == theirs


def assert_keys_fit(model, device_map):
    check_device_map(model, device_map)
    assert set(device_map) <= {*dict(model.named_modules()), *model.state_dict()}


@torch.no_grad()
def outputs(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **more)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_map_loads_in_transformers(family, saved, tmp_path):
    folder, original = saved(family)
    needed = total(run_json("plan", folder, *ROOMY, "--context", 1), "total_bytes")
    weights = sum(parameter.nbytes for parameter in original.parameters())
    tight = [*ROOMY, "--context", 1, "--max-memory", f"cpu={needed - weights // 3}"]
    plan, device_map = plan_and_map(folder, tmp_path, *tight)
    assert set(device_map.values()) == {"cpu", "disk"}
    assert_exact(plan, original)

    model = FAMILIES[family][0].from_pretrained(
        folder, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert torch.allclose(outputs(model).logits, outputs(original).logits, atol=1e-5)

    again = run("plan", folder, *ROOMY, "--device-map", tmp_path / "map.json", "--json")
    assert json.loads(again.stdout)["device_map"] == plan["device_map"]
    assert again.stderr == ""


@pytest.mark.parametrize("family", FAMILIES)
def test_a_map_for_gpus_names_the_modules_and_counts_their_bytes(family, saved, tmp_path):
    folder, model = saved(family)
    flags = ["--max-memory", "0=1GiB,1=1GiB", "--device-map", "balanced"]
    plan, device_map = plan_and_map(folder, tmp_path, *flags)
    assert set(device_map.values()) == {0, 1}
    assert_keys_fit(model, device_map)
    assert_exact(plan, model)


def with_tied_copies(tensors):
    for module in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head"):
        tensors[f"{module}.weight"] = tensors["shared.weight"].clone()


def without_prefix(tensors):
    for name in list(tensors):
        tensors[name.split(".", 1)[1]] = tensors.pop(name)


@pytest.mark.parametrize(
    ("family", "change"),
    [("t5", with_tied_copies), ("opt", without_prefix), ("falcon", without_prefix)],
)
def test_older_ways_of_saving_give_the_same_map(family, change, saved, tmp_path):
    original, model = saved(family)
    folder = shutil.copytree(original, tmp_path / "model")
    edit_weights(folder, change)
    plan, device_map = plan_and_map(folder, tmp_path, *ROOMY)
    assert device_map == run_json("plan", original, *ROOMY)["device_map"]
    assert_exact(plan, FAMILIES[family][0].from_pretrained(folder, device_map=device_map))
    assert_keys_fit(model, device_map)


@pytest.mark.parametrize(
    ("loader", "family", "settings"),
    [
        (AutoModelForCausalLM, "deepseek_v4", {"num_hidden_layers": 4, "n_routed_experts": 8}),
        (AutoModelForCausalLM, "ernie4_5_moe", {"num_hidden_layers": 3, "moe_num_experts": 8}),
        (AutoModelForCausalLM, "granitemoe", {"num_hidden_layers": 2}),
        (AutoModelForCausalLM, "phimoe", {"num_hidden_layers": 2}),
        (AutoModelForCausalLM, "rwkv", {"num_hidden_layers": 2}),
        (AutoModelForSeq2SeqLM, "marian", {"encoder_layers": 2, "decoder_layers": 2}),
        (AutoModelForImageTextToText, "blip-2", {}),
        (AutoModelForImageTextToText, "qwen2_vl", {"text_config": {"num_hidden_layers": 2}}),
        (AutoModelForImageClassification, "vit", {"num_hidden_layers": 2}),
    ],
)
def test_keys_follow_what_transformers_renames_on_loading(loader, family, settings, tmp_path):
    with torch.device("meta"):
        model = loader.from_config(AutoConfig.for_model(family, **settings), dtype=torch.float32)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    unsaved = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or [])}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in unsaved}
    stored = revert_weight_conversion(model, state)
    tensors = [Tensor(name, tensor.shape, "F32") for name, tensor in stored.items()]
    write_shard(tmp_path / "model.safetensors", tensors)

    size = sum(tensor.size for tensor in tensors)
    planned = run_json("plan", tmp_path, "--max-memory", f"0={size // 3},cpu=1TiB")["device_map"]
    # An exported map also keeps room on the GPU for a layer of experts.
    _, exported = plan_and_map(tmp_path, tmp_path, "--max-memory", f"0={size * 9 // 10},cpu=1TiB")
    for device_map in (planned, exported):
        assert_keys_fit(model, device_map)
        assert any(key.endswith(".experts") for key in device_map) == ("experts" in "".join(state))


@pytest.mark.parametrize(
    "family", ["qwen2_moe", "gpt_neox_japanese", "opt", "falcon", "gemma4_text", "t5", "paligemma"]
)
def test_the_cache_is_as_large_as_that_of_transformers(family, saved):
    folder, model = saved(family)
    cache = outputs(model).past_key_values
    layers = getattr(cache, "self_attention_cache", cache).layers
    theirs = sum(
        layer.keys.nbytes + layer.values.nbytes for layer in layers if layer.keys is not None
    )
    assert total(run_json("plan", folder, *ROOMY, *FLOAT), "kv_cache_bytes") == theirs


@pytest.mark.parametrize(
    ("family", "estimated", "unknown"),
    [
        ("deepseek_v2", "one latent vector", None),
        ("gpt_neox_japanese", "The KV cache of 4 layers", None),
        ("bert", "Scratch", None),
        ("mamba", "Scratch", "recurrent layers"),
        ("t5", "The KV cache of 3 layers", "attention to the encoder"),
        ("paligemma", "The KV cache of 4 layers", "images or sound"),
    ],
)
def test_the_plan_says_what_it_does_not_know(family, estimated, unknown, saved):
    folder = saved(family)[0]
    plan = run_json("plan", folder)
    assert plan["runnable"] is False
    assert any(estimated in sentence for sentence in plan["estimated"])
    assert [unknown in sentence for sentence in plan["unknown"]] == [True] * bool(unknown)
    text = run("plan", folder).stdout
    assert "cannot run this family" in text
    assert all(sentence in text for sentence in plan["estimated"] + plan["unknown"])


def test_a_family_that_runs_has_no_caveats(llama):
    plan = run_json("plan", llama)
    assert (plan["runnable"], plan["estimated"], plan["unknown"]) == (True, [], [])


@pytest.mark.parametrize(
    "changes", [{"num_attention_heads": None}, {"layer_types": ["compressed_sparse_attention"] * 4}]
)
def test_a_cache_that_the_config_does_not_tell_is_not_guessed(changes, unrunnable):
    edit_json(unrunnable / "config.json", **changes)
    plan = run_json("plan", unrunnable)
    assert total(plan, "kv_cache_bytes") == 0
    assert "The KV cache cannot be told" in plan["unknown"][0]


def test_quantizing_is_counted_as_for_a_family_that_runs(llama, own_llama):
    edit_json(own_llama / "config.json", model_type="a_new_family")
    flags = ["--quantize", "W4A16", "--quantize-head", "W8A16", "--group-size", 32]
    known, generic = (run_json("plan", folder, *flags) for folder in (llama, own_llama))
    assert total(generic, "weights_bytes") == total(known, "weights_bytes")
    assert generic["device_map"] == known["device_map"]


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "FP8_DYNAMIC", "NVFP4A16"])
def test_quantized_weights_count_as_stored(scheme, saved, tmp_path):
    output = tmp_path / "out"
    # transformers cannot load experts in two of these schemes.
    flags = ("--scheme", scheme, "--output", output, "--force")
    report = run_json("compress", saved("deepseek_v2")[0], *flags)
    plan = run_json("plan", output, *ROOMY)
    assert total(plan, "weights_bytes") == report["bytes"]
    assert not any("irregular" in sentence for sentence in plan["estimated"])


def test_deepseek_v3_from_its_headers(tmp_path):
    folder = write_hollow(tmp_path / "model", DEEPSEEK_V3, shards=163)
    flags = ["--max-memory", "0=32GiB,cpu=512GiB", "--context", 4096]
    plan, device_map = plan_and_map(folder, tmp_path, *flags)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder, quantization_config=None), dtype=torch.bfloat16
        )
    assert_keys_fit(model, device_map)

    def stored_bytes(name, tensor):
        if name.endswith("e_score_correction_bias"):
            return 4 * tensor.numel()
        if "_proj" not in name:
            return 2 * tensor.numel()
        *experts, rows, columns = tensor.shape
        scales = -(-rows // 128) * -(-columns // 128) * (experts or [1])[0]
        return tensor.numel() + 4 * scales

    theirs = sum(stored_bytes(*entry) for entry in model.state_dict().items())
    assert total(plan, "weights_bytes") + plan["offloaded_bytes"] == theirs
    assert total(plan, "kv_cache_bytes") == 61 * 4096 * (512 + 64) * 2
    assert any("model.layers.61 are not loaded" in note for note in plan["notes"])
    # What every token uses has the GPU; only experts are sent to the disk.
    assert {store for key, store in device_map.items() if key.endswith("self_attn")} == {0}
    on_disk = [key for key, store in device_map.items() if store == "disk" and "layers" in key]
    assert on_disk and all(key.endswith(".mlp.experts") for key in on_disk)
    # Without the room that transformers needs, 24 GiB are enough for that.
    smaller = run_json("plan", folder, *flags, "--max-memory", "0=24GiB,cpu=512GiB")["device_map"]
    assert {store for key, store in smaller.items() if key.endswith("self_attn")} == {"cuda:0"}
    on_disk = [key for key, store in smaller.items() if store == "disk" and "layers" in key]
    assert on_disk and all(key.endswith(".mlp.experts") for key in on_disk)


def test_a_hub_model_is_planned_without_its_weights(saved, tmp_path):
    folder, model = tmp_path / "model", saved("gpt_neox_japanese")[1]
    model.save_pretrained(folder, max_shard_size="300KB")
    with MockHub() as hub:
        hub.add("org/tiny", folder)
        plan = run_json("plan", "org/tiny", *ROOMY, env=hub.env(tmp_path / "cache"))
        assert hub.bytes_sent() < total(plan, "weights_bytes") / 4
    assert_exact(plan, model)


def test_nothing_runs_it(unrunnable, tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text(run("plan", unrunnable, "--json").stdout)
    for verb, *flags in [
        ["download"],
        ["generate", "--prompt", "Hi"],
        ["logits", "--tokens", 1, "--output", tmp_path / "logits"],
        ["eval", "--dataset", plan],
        ["bench"],
        ["bench", "--max-memory", "cpu=1000"],
        ["bench", "--plan", plan],
        ["plan", "--plan", plan],
    ]:
        done = run(verb, unrunnable, *flags, status=2)
        assert "'gpt_neox_japanese', which is not a supported family" in done.stderr


def test_a_shortfall_comes_with_flags_that_fit(saved):
    flags = ["plan", saved("deepseek_v2")[0], "--max-memory", "cpu=500000", "--no-offload"]
    plan = run_json(*flags, status=3)
    assert plan["runnable"] is False and plan["suggestions"]
    for suggestion in plan["suggestions"]:
        assert run_json(*flags, *suggestion["flags"])["fits"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"model_type": None}, "'model_type'"),
        ({"model_type": 7}, "'model_type'"),
        ({"architectures": "GPTNeoX"}, "'architectures'"),
        ({"hidden_size": 2**40}, "'hidden_size'"),
        ({"hidden_size": 64.5}, "'hidden_size'"),
        ({"num_attention_heads": 10**9}, "'num_attention_heads'"),
        ({"num_hidden_layers": 5000}, "'num_hidden_layers'"),
        ({"tie_word_embeddings": "yes"}, "'tie_word_embeddings'"),
    ],
)
def test_a_bad_setting_is_named(changes, said, unrunnable):
    edit_json(unrunnable / "config.json", **changes)
    assert said in run("plan", unrunnable, status=2).stderr


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ([], "holds no tensors"),
        (["first.weight", "second.weight"], "no repeated blocks"),
        (["net.9.mlp.weight"], "among the 4 layers"),
        (["net.0.mlp.weight", "a(b.weight"], "'a(b'"),
        (["net.0.mlp.weight", "net"], "'net' has the name of a module"),
        (["net.0.mlp.weight", ".weight"], "a device map needs names"),
        (["net.0.mlp.weight", "x" * 2000], "limit of 1024 bytes"),
        ([f"net.{i}.mlp.weight" for i in range(5000)], "limit of 4096 modules"),
    ],
)
def test_tensors_that_cannot_be_placed_are_refused(names, said, unrunnable):
    save_file({name: torch.zeros(2, 2) for name in names}, unrunnable / "model.safetensors")
    assert said in run("plan", unrunnable, status=2).stderr


def test_a_checkpoint_without_ends_gets_no_keys_for_them(unrunnable, tmp_path):
    tensors = {f"net.{i}.mlp.weight": torch.zeros(64, 64) for i in range(4)}
    save_file(tensors, unrunnable / "model.safetensors")
    for flags in (ROOMY, ["--max-memory", "0=1GiB,1=1GiB", "--device-map", "balanced"]):
        plan, device_map = plan_and_map(unrunnable, tmp_path, *flags)
        assert list(device_map) == [f"net.{i}" for i in range(4)]
        assert total(plan, "weights_bytes") == 4 * 64 * 64 * 4


def test_odd_tensors_are_counted(saved, unrunnable):
    odd = {
        "scalar": torch.tensor(1.0),
        "empty": torch.zeros(0, 8),
        "mask": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "wide.weight": torch.zeros(3, 5, dtype=torch.float64),
        "codes.weight": torch.zeros(3, 6, dtype=torch.uint8),
    }
    edit_weights(
        unrunnable,
        lambda tensors: tensors.update({f"gpt_neox_japanese.layers.1.{k}": odd[k] for k in odd}),
    )
    before, after = (
        run_json("plan", folder, *ROOMY) for folder in (saved("gpt_neox_japanese")[0], unrunnable)
    )
    added = total(after, "weights_bytes") - total(before, "weights_bytes")
    assert added == sum(tensor.nbytes for tensor in odd.values())


def test_experts_of_unlike_shapes_stay_with_their_block(saved, tmp_path):
    folder = shutil.copytree(saved("qwen2_moe")[0], tmp_path / "model")
    name = "model.layers.2.mlp.experts.1.up_proj.weight"
    edit_weights(folder, lambda tensors: tensors.update({name: tensors[name].T.contiguous()}))
    plan = run_json("plan", folder, *ROOMY)
    assert any("In 1 of the blocks" in sentence for sentence in plan["estimated"])
    assert_exact(plan, saved("qwen2_moe")[1])


def test_layers_slide_only_where_the_config_says_which(unrunnable):
    def cache(**changes):
        edit_json(unrunnable / "config.json", **changes)
        return total(run_json("plan", unrunnable, *ROOMY, "--context", 512), "kv_cache_bytes")

    whole = cache()
    assert cache(sliding_window=16) == whole
    assert whole / 2 < cache(sliding_window_pattern=2) < 0.6 * whole


def test_layers_that_share_attention_have_a_cache_each(tmp_path):
    types = ["mamba", "hybrid"] * 2
    settings = {**COMMON, **TIED, "layers_block_type": types, "n_mamba_heads": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("zamba2", **settings))
    model.save_pretrained(tmp_path)
    layers = outputs(model).past_key_values.layers
    theirs = sum(2 * layers[i].keys.nbytes for i in (1, 3))
    assert total(run_json("plan", tmp_path, *ROOMY, *FLOAT), "kv_cache_bytes") == theirs


@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (-math.inf, "-Infinity")])
def test_a_constant_in_place_of_a_number_is_named(value, word, own_llama):
    edit_json(own_llama / "config.json", rms_norm_eps=value)
    refused = run("plan", own_llama, status=2).stderr
    assert f"'rms_norm_eps' must be a number, not {word}" in refused


def test_pythons_constants_may_stand_in_a_config(unrunnable, tmp_path):
    expected = run_json("plan", unrunnable, *ROOMY)["devices"]
    more = {"time_step_limit": [-math.inf, math.inf], "note": 'a "NaN" \\', "gap": math.nan}
    edit_json(unrunnable / "config.json", **more)
    assert run_json("plan", unrunnable, *ROOMY)["devices"] == expected
    run("compress", unrunnable, "--scheme", "W8A16", "--output", tmp_path / "out")
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert repr({key: getattr(config, key) for key in more}) == repr(more)
