"""What the tests of fine-tuning share: rows, and a plain PyTorch loop."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from program import run, run_rows, write_rows
from tiny import FLOAT, load, some_tokens
from transformers import get_scheduler

TOLERANCE = 1e-3
# One is longer than the queries that the gradient of attention takes at once.
ROWS = [some_tokens(length, length) for length in (9, 30, 3, 75, 17, 12, 26)]
# At four times this rate, PyTorch in float32 strays from itself in float64 by more than 1e-3.
RATE = 5e-4
TEN_STEPS = ("--steps", 10, "--learning-rate", RATE, "--no-shuffle", *FLOAT)


def rows_file(scratch, rows=ROWS):
    return write_rows(scratch / "rows.jsonl", [{"input_ids": ids} for ids in rows])


def finetune(model, output, *flags, rows=ROWS, **options):
    data = rows_file(output.parent, rows)
    return run_rows("finetune", model, "--dataset", data, "--output", output, *flags, **options)


def refusal(model, output, *flags, status=2, **options):
    data = rows_file(output.parent)
    ask = ("finetune", model, "--dataset", data, "--output", output, *flags)
    return run(*ask, status=status, **options).stderr


def random_adapter(model, folder, **config):
    """As peft writes it, with both weights random, so that neither's gradient hides."""
    model = load(model)
    names = {name.rsplit(".")[-1] for name, _ in model.named_modules()}
    usual = ["q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "c_attn", "c_proj", "c_fc"]
    usual += ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "in_proj_qkv", "out_proj"]
    usual += ["per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"]
    usual += ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    if "experts" not in names:
        usual += ["gate_proj", "up_proj", "down_proj", "gate_up_proj"]
    settings = {"r": 4, "lora_alpha": 6, "target_modules": sorted(names & set(usual))}
    settings["fan_in_fan_out"] = "c_attn" in names
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings | config))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, 0, 0.1)
    adapted.save_pretrained(folder)
    return folder


def with_adapter(model, adapter):
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


def summed_loss(model, ids, teacher):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    if teacher is None:
        return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")
    with torch.no_grad():
        taught = teacher(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return (taught.exp() * (taught - logits.log_softmax(-1))).sum()


def their_steps(
    model, rows=ROWS, each=2, steps=10, decay=0, schedule=("constant", 0), clip=1, teacher=None
):
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, weight_decay=decay)
    scheduler = get_scheduler(schedule[0], optimizer, schedule[1], steps)
    updates = []
    for step in range(steps):
        batch = [rows[(step * each + i) % len(rows)] for i in range(each)]
        tokens = sum(len(ids) - 1 for ids in batch)
        loss = sum(summed_loss(model, ids, teacher) for ids in batch) / tokens
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, clip).item()
        updates.append({"step": step + 1, "loss": loss.item(), "grad_norm": norm, "tokens": tokens})
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return updates


def check_steps(ours, theirs, what=""):
    for found, expected in zip(ours, theirs, strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=TOLERANCE), (
            f"{what}: {found} {expected}"
        )
