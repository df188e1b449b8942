"""Maps for GPUs, against where accelerate would run each module and what it would fetch."""

import json

import pytest
from accelerate import big_modeling
from families import make_family
from program import run, run_json
from tiny import FLOAT, load

LAYERS = 8
EXPERTS = 16 * 3 * 64 * 128 * 4  # The bytes of a layer's.
SIZES = ["--context", 16, "--threads", 1, *FLOAT]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    shape = {"num_experts": 16, "moe_intermediate_size": 128, "num_hidden_layers": LAYERS}
    return make_family(tmp_path_factory.mktemp("moe"), "qwen3_moe", mlp_only_layers=[0], **shape)


def export(folder, scratch, budgets, *flags):
    budgets = ",".join(f"{name}={int(size)}" for name, size in budgets.items())
    path = scratch / "map.json"
    plan = run_json(
        "plan", folder, "--max-memory", budgets, *SIZES, *flags, "--export-device-map", path
    )
    return plan, json.loads(path.read_text())


def executing_devices(model, device_map, monkeypatch):
    """accelerate's table of where each key runs, taken before it touches a GPU."""

    def stop(_, execution_device, **options):
        raise StopIteration(execution_device)

    monkeypatch.setattr(big_modeling, "attach_align_device_hook_on_blocks", stop)
    in_memory = {key: "cpu" if to == "disk" else to for key, to in device_map.items()}
    with pytest.raises(StopIteration) as stopped:
        big_modeling.dispatch_model(model, in_memory)
    return stopped.value.value


@pytest.mark.parametrize("strategy", ["auto", "balanced", "balanced_low_0", "sequential"])
@pytest.mark.parametrize("sizes", [(2.5, 2.5, 99), (2.5, 1.5, 1.5), (3.7, 3.9, 99), (1.5, 5.5, 99)])
def test_accelerate_can_run_the_map(strategy, sizes, moe, tmp_path, monkeypatch):
    budgets = {name: size * EXPERTS for name, size in zip((0, 1, "cpu"), sizes, strict=True)}
    plan, device_map = export(moe, tmp_path, budgets, "--device-map", strategy)
    assert {0, 1} < set(device_map.values())
    model = load(moe)
    runs_on = executing_devices(model, device_map, monkeypatch)

    # Only a module with a key has its input moved, so a block without one must not change device.
    previous = runs_on["model.embed_tokens"]
    for block in (f"model.layers.{i}" for i in range(LAYERS)):
        parts = {device for key, device in runs_on.items() if key.startswith(f"{block}.")}
        assert parts in (set(), {previous}), block
        previous = runs_on.get(block, previous)

    def store(name):
        return next(to for key, to in device_map.items() if f"{name}.".startswith(f"{key}."))

    held = {0: 0, 1: 0, "cpu": 0, "disk": 0}
    fetched = 0
    for name, module in model.named_modules():
        if own := sum(parameter.nbytes for parameter in module.parameters(recurse=False)):
            held[store(name)] += own
            fetched = max(fetched, own if store(name) in ("cpu", "disk") else 0)
    assert held[runs_on[""]] + fetched < budgets[runs_on[""]]
    assert not any("cannot" in note or "run out" in note for note in plan["notes"])


def test_attention_stays_on_the_gpus(moe, tmp_path):
    _, device_map = export(moe, tmp_path, {0: 2.5 * EXPERTS, 1: 2.5 * EXPERTS, "cpu": 2**30})
    offloaded = [key for key, to in device_map.items() if to == "cpu" and "layers" in key]
    assert offloaded and all(key.endswith(".experts") for key in offloaded)


def test_a_gpu_that_cannot_hold_a_layer_of_experts_is_left_out(moe, tmp_path):
    plan, device_map = export(moe, tmp_path, {0: EXPERTS, "cpu": 2**30})
    assert set(device_map.values()) == {"cpu"}
    assert "the map does without it" in plan["notes"][0]


def test_a_given_map_is_kept_and_its_faults_are_noted(moe, tmp_path):
    given = tmp_path / "given.json"
    given.write_text(json.dumps({"": "cpu", "model.layers.0": 0, "model.layers.2.mlp.experts": 1}))
    budgets = {0: EXPERTS / 2, 1: 2 * EXPERTS, "cpu": 2**30}
    plan, device_map = export(moe, tmp_path, budgets, "--device-map", given)
    assert (device_map["model.layers.0"], device_map["model.layers.2.mlp.experts"]) == (0, 1)
    out_of_memory, between = plan["notes"]
    assert "may run out of memory" in out_of_memory
    assert "cannot run model.layers.2" in between


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_map_may_name_the_parameters_of_experts(family, tmp_path):
    folder, given = make_family(tmp_path / "model", family), tmp_path / "map.json"
    experts = "model.layers.1.mlp.experts"
    keys = {name: "disk" for name, _ in load(folder).named_parameters() if experts in name}
    given.write_text(json.dumps({"": "cpu", **keys}))
    done = run("plan", folder, "--device-map", given, "--json")
    assert json.loads(done.stdout)["device_map"][experts] == "disk"
    assert "warning" not in done.stderr

    given.write_text(json.dumps({"": "cpu", f"{experts}.gate_up_proj": "disk"}))
    assert "stay together" in run("plan", folder, "--device-map", given, status=2).stderr


def test_a_map_may_name_a_dropout(tmp_path):
    folder, given = make_family(tmp_path / "model", "gpt_neox"), tmp_path / "map.json"
    given.write_text(json.dumps({"": "cpu", "gpt_neox.emb_dropout": "cpu"}))
    assert "warning" not in run("plan", folder, "--device-map", given).stderr


def test_a_small_dense_layer_before_large_ones_is_counted_as_it_is(moe):
    flags = ["--devices", "cpu:0,cpu:1", "--device-map", "balanced"]
    plan = run_json("plan", moe, *flags, *SIZES)
    model, theirs = load(moe), {"cpu:0": 0, "cpu:1": 0}
    for module, device in plan["device_map"].items():
        theirs[device] += sum(each.nbytes for each in model.get_submodule(module).parameters())
    assert {device["name"]: device["weights_bytes"] for device in plan["devices"]} == theirs
    assert abs(theirs["cpu:0"] - theirs["cpu:1"]) < 1.1 * EXPERTS
