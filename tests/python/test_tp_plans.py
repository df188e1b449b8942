"""Where a tensor-parallel plan comes from, what it may say, and which ranks are chosen."""

import json

import pytest
from families import SETTINGS, TOLERANCE, make_family
from hollow import LLAMA_70B, write_hollow
from launchers import mpirun
from program import SHIM, run, run_json
from quantized import SMALL, TOKENS, gptq, rewrite
from tiny import FLOAT, edit_json, largest_error, load, make_model, our_logits, their_logits
from transformers import AutoConfig

ATTENTION, MLP = "layers.*.self_attn.", "layers.*.mlp."
MIB = 1 << 20


def write(folder, value, name="tp.json"):
    (folder / name).write_text(json.dumps(value))
    return folder / name


def parallel(folder, *flags):
    return run_json("plan", folder, "--tp", 2, *flags)["tensor_parallel"]


def check(folder, scratch, *flags, model=None):
    expected = their_logits(model or load(folder), TOKENS)
    for count in (2, 3, 5):
        ours = our_logits(folder, TOKENS, scratch, *FLOAT, "--prefill", 30, "--tp", count, *flags)
        assert largest_error(ours, expected) < TOLERANCE, count


def test_a_file_comes_before_the_config_and_that_before_the_family(own_llama, tmp_path):
    assert run_json("plan", own_llama)["tensor_parallel"] is None
    assert parallel(own_llama)["source"] == "builtin"
    edit_json(own_llama / "config.json", base_model_tp_plan={MLP + "up_proj": "colwise"})
    by_config = parallel(own_llama)
    assert by_config["source"] == "config"
    assert [rank["query_heads"] for rank in by_config["ranks"]] == [[0, 4], [0, 4]]
    assert [rank["ffn"] for rank in by_config["ranks"]] == [[0, 64], [64, 128]]
    check(own_llama, tmp_path)
    assert parallel(own_llama, "--tp-plan", write(tmp_path, {}))["source"] == "file"
    assert parallel(own_llama, "--tp-plan", "detect")["source"] == "detected"
    assert parallel(make_family(tmp_path / "gpt2", "gpt2"))["source"] == "detected"


def test_what_a_plan_leaves_out_is_replicated(llama, tmp_path):
    whole = run_json("plan", llama)["devices"][0]["weights_bytes"]
    file = write(tmp_path, {"model.layers.1.mlp.down_proj": "rowwise"})
    ranks = parallel(llama, "--tp-plan", file)["ranks"]
    assert [rank["weights_bytes"] for rank in ranks] == [whole - 64 * 64 * 4] * 2
    check(llama, tmp_path, "--tp-plan", file)


# What a family's plans name and its tiny model lacks.
ABSENT = {
    "qwen3_moe": "mlp.gate_proj",
    "qwen3_next": "mlp.gate_proj",
    "gemma4_text": "experts",
    "deepseek_v3": "self_attn.q_proj",
}


@pytest.mark.parametrize("family", ["llama", "qwen3", *SETTINGS])
def test_the_plans_that_transformers_has_run_as_written(family, tmp_path):
    folder, config = make_family(tmp_path / "model", family), AutoConfig.for_model(family)
    rules = config.base_model_tp_plan or {}
    has_attention = "self_attn" in str(rules) or ".attention." in str(rules)
    assert parallel(folder)["source"] == ("builtin" if has_attention else "detected")
    for plan in filter(None, (rules, rules | (getattr(config, "base_model_ep_plan", None) or {}))):
        file = write(tmp_path, plan)
        warned = "warning" in run("plan", folder, "--tp", 2, "--tp-plan", file).stderr
        assert warned == (family in ABSENT and ABSENT[family] in str(plan))
        check(folder, tmp_path, "--tp-plan", file)


def test_a_plan_may_name_the_lm_head_as_it_is_stored(tmp_path):
    folder = make_family(tmp_path / "model", "gpt_neox")
    stored, loaded = (
        parallel(folder, "--tp-plan", write(tmp_path, {name: "colwise_rep"}))["ranks"]
        for name in ("embed_out", "lm_head")
    )
    assert stored == loaded


PLANS = {
    "q_proj but not o_proj": {ATTENTION + "q_proj": "colwise"},
    "o_proj alone": {ATTENTION + "o_proj": "rowwise_split_input"},
    "keys alone": {ATTENTION + "k_proj": "colwise", ATTENTION + "v_proj": "colwise_rep"},
    "all gathered": {
        part + name + "_proj": "colwise_gather_output"
        for part, names in ((ATTENTION, "qkvo"), (MLP, ("gate", "up", "down")))
        for name in names
    },
    "the wrong way round": {
        ATTENTION + "q_proj": "rowwise",
        ATTENTION + "o_proj": "colwise",
        MLP + "gate_proj": "rowwise_rep",
        MLP + "up_proj": "local_colwise",
        MLP + "down_proj": "colwise",
        "embed_tokens": "embedding_colwise",
        "lm_head": "rowwise",
    },
    "4.x": {
        MLP + "up_proj": "local_colwise",
        MLP + "down_proj": "local_rowwise",
        MLP[:-1]: "gather",
    },
}


@pytest.mark.parametrize("name", PLANS)
def test_any_plan_gives_the_same_logits(name, tmp_path):
    file = write(tmp_path, PLANS[name])
    settings = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    check(make_model(tmp_path / "tied", **settings), tmp_path, "--tp-plan", file)
    check(make_family(tmp_path / "gemma", "gemma3_text"), tmp_path, "--tp-plan", file)
    plain = make_model(tmp_path / "plain", **SMALL)
    folder, model = rewrite(plain, tmp_path / "reordered", *gptq(desc_act=True))
    check(folder, tmp_path, "--tp-plan", file, model=model)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_are_dealt_out_whole(family, fused, tmp_path):
    folder = make_family(tmp_path / "model", family, fused=fused)
    file = write(tmp_path, {MLP + "experts": "grouped_gemm"})
    half = SETTINGS[family]["num_local_experts"] // 2
    ranks = parallel(folder, "--tp-plan", file)["ranks"]
    assert [rank["experts"] for rank in ranks] == [[0, half], [half, 2 * half]]
    check(folder, tmp_path, "--tp-plan", file)
    check(folder, tmp_path, "--tp-plan", file, "--max-memory", "cpu=1100000")


@pytest.mark.parametrize("prefix", ["", "local_"])
def test_experts_that_are_stored_transposed_take_transposed_styles(prefix, tmp_path):
    folder = make_family(tmp_path / "model", "gpt_oss")
    styles = {"gate_up_proj": "packed_rowwise", "down_proj": "colwise"}
    file = write(tmp_path, {f"{MLP}experts.{name}": prefix + s for name, s in styles.items()})
    ranks = parallel(folder, "--tp-plan", file)["ranks"]
    assert [rank["ffn"] for rank in ranks] == [[0, 32], [32, 64]]
    check(folder, tmp_path, "--tp-plan", file)


def test_a_config_without_rules_is_no_plan(llama):
    said = run("plan", llama, "--tp", 2, "--tp-plan", llama / "config.json", status=2).stderr
    assert "has no 'base_model_tp_plan'" in said


def test_a_context_that_was_lowered_to_fit_does_fit(smollm2):
    for least in range(64_000, 72_000, 571):
        budgets = f"cpu:0={3 * least}KiB,cpu:1={least}KiB,cpu:2={2 * least}KiB"
        whole_pool = ("--batch", 4, "--kv-tokens", 4 * 4096)
        plan = run_json("plan", smollm2, "--tp", 3, *whole_pool, "--max-memory", budgets)
        assert plan["context"] < 4096 and plan["offloaded_bytes"] == 0


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({ATTENTION + "q_proj": "diagonal"}, "'diagonal'"),
        ({ATTENTION + "q_proj": "grouped_gemm"}, "is for experts"),
        ({ATTENTION + "q_proj": 1}, "must be"),
        ({"layers.*.input_layernorm": "colwise"}, "only linear layers"),
        ({"blocks.*.attn": "colwise"}, "names no module"),
        (["colwise"], "must be"),
    ],
)
def test_a_bad_plan_is_refused_by_name(rules, cause, own_llama, tmp_path):
    file = write(tmp_path, rules)
    assert cause in run("plan", own_llama, "--tp", 2, "--tp-plan", file, status=2).stderr
    edit_json(own_llama / "config.json", base_model_tp_plan=rules)
    if cause != "names no module":  # The two ends are added to a config's rules.
        assert cause in run("plan", own_llama, "--tp", 2, status=2).stderr
    run("plan", own_llama, "--max-memory", "0=1GiB,1=1GiB")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--tp", 0), "--tp is 0"),
        (("--tp", "two"), "'two'"),
        (("--tp", 1000, "--pp", 2), "outside the limits"),
        (("--pp", 5), "the model has 4"),
        (("--tp", 3, "--devices", "cpu:0,cpu:1"), "3 ranks"),
        (("--tp", 2, "--devices", "cuda:0,cuda:1"), "no GPU cuda:0"),
        (("--tp", 2, "--device-map", "balanced"), "--device-map"),
        (("--tp", 2, "--export-device-map", "unwritten.json"), "--export-device-map"),
        (("--tp", 2, "--tp-plan", "absent.json"), "absent.json"),
        (("--tp-plan", "absent.json"), "absent.json"),
    ],
)
def test_bad_flags_are_refused(flags, cause, llama):
    assert cause in run("plan", llama, *flags, status=2).stderr


def test_ranks_take_the_devices_named_then_the_gpus_then_the_host(llama):
    def names(*flags, **options):
        return [device["name"] for device in run_json("plan", llama, *flags, **options)["devices"]]

    assert names("--tp", 3) == ["cpu:0", "cpu:1", "cpu:2"]
    assert names("--tp", 2, "--max-memory", "3=1GiB,5=1GiB,cpu=1GiB") == ["cuda:3", "cuda:5"]
    assert names("--tp", 2, env=SHIM) == ["cuda:0", "cuda:1"]
    assert names("--tp", 2, env=SHIM, launcher=mpirun(2)) == ["cuda:0", "cuda:1"]
    assert "fewer GPUs than ranks" in run("plan", llama, "--tp", 3, env=SHIM).stderr


def test_a_budget_is_divided_among_threads_and_given_to_each_process(llama):
    flags = ("plan", llama, "--tp", 2, "--max-memory", "cpu=64MiB", "--threads", 4)
    for launcher, expected in (((), (32 * MIB, 2)), (mpirun(2), (64 * MIB, 4))):
        devices = run_json(*flags, launcher=launcher)["devices"]
        assert [(each["budget_bytes"], each["threads"]) for each in devices] == [expected] * 2
    [alone] = run_json("plan", llama)["devices"]
    for device in run_json("plan", llama, "--tp", 4, launcher=mpirun(4))["devices"]:
        assert device["budget_bytes"] == pytest.approx(alone["budget_bytes"] / 4, 0.15)


def test_a_saved_plan_runs_again_unless_it_is_spoiled(llama, tmp_path):
    budgets = "cpu:0=300000,cpu:1=150000,cpu:2=120000,cpu:3=120000"
    flags = ("--tp", 2, "--pp", 2, "--max-memory", budgets, "--context", 40, *FLOAT)
    plan = run_json("plan", llama, *flags)
    assert plan["offloaded_bytes"] > 0
    assert [stage["ranks"] for stage in plan["pipeline_parallel"]["stages"]] == [[0, 2], [2, 4]]
    file, expected = write(tmp_path, plan), their_logits(load(llama), TOKENS)
    assert run_json("plan", llama, "--plan", file) == plan
    for launcher in ((), mpirun(4)):
        ours = our_logits(llama, TOKENS, tmp_path, "--plan", file, launcher=launcher)
        assert largest_error(ours, expected) < TOLERANCE

    def refusal(change):
        spoiled = json.loads(json.dumps(plan))
        change(spoiled)
        return run("plan", llama, "--plan", write(tmp_path, spoiled), status=2).stderr

    assert "4 entries" in refusal(lambda p: p["devices"].pop())
    assert "in order" in refusal(lambda p: p["devices"][3].update(layers=[0, 9]))
    assert "share of" in refusal(lambda p: p["devices"][1].update(share=7))
    assert "'nowhere'" in refusal(lambda p: p["devices"][0]["streamed"].append("nowhere"))
    assert "'askew'" in refusal(lambda p: p["tensor_parallel"]["rules"].update(lm_head="askew"))
    assert "cannot be changed" in refusal(lambda p: p["placements"][1].update(decode="cpu:1"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_hollow(tmp_path_factory.mktemp("large"), LLAMA_70B | {"num_hidden_layers": 8}, 1)


def linked(folder, speed):
    links = [
        {"from": f"cuda:{gpu}", "to": f"cuda:{1 - gpu}", "bytes_per_second": speed}
        for gpu in (0, 1)
    ]
    hardware = write(folder, {"devices": [], "links": links}, "hardware.json")
    return "--max-memory", "0=24GiB,1=24GiB", "--hardware", hardware


def test_auto_follows_the_links_and_says_why(large, tmp_path):
    fast = run_json("plan", large, "--tp", "auto", *linked(tmp_path, 50e9))
    assert fast["tensor_parallel"]["size"] == 2
    assert "chose --tp 2" in fast["notes"][-1] and "a layer split would take" in fast["notes"][-1]
    slow = run_json("plan", large, "--tp", "auto", *linked(tmp_path, 1e8))
    assert slow["tensor_parallel"] is None
    assert "chose a layer split" in slow["notes"][-1] and "--tp 2 would take" in slow["notes"][-1]
    assert "only one device" in run_json("plan", large, "--tp", "auto")["notes"][-1]


def test_a_layer_split_mentions_tp_only_where_that_is_faster(large, tmp_path):
    fast = run_json("plan", large, *linked(tmp_path, 50e9))
    assert fast["tensor_parallel"] is None and "--tp 2 is predicted" in fast["notes"][-1]
    assert "--tp" not in run("plan", large, *linked(tmp_path, 1e8)).stderr
    assert "--tp" not in run("plan", large, "--max-memory", "cpu:0=24GiB,cpu:1=24GiB").stderr
