"""Tiny random checkpoints, written by transformers, and transformers' answers for them."""

import json

import torch
from program import run
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# A Llama of this shape has 147,968 bytes a layer, and 65,536 each for embedding and head.
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
FLOAT = ("--activations", "float")


def auto_class(config):
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def random_model(config, seed=0):
    torch.manual_seed(seed)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        # The usual ones, zeros and small weights would hide mistakes.
        for name, parameter in model.named_parameters():
            if "norm" in name or ".ln_" in name or name.endswith("expert_scale"):
                parameter.uniform_(0.5, 1.5)
                # It has no other scale on its scores. Without one, float32 strays from float64.
                if config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                    parameter *= 2 / len(parameter) ** 0.5
            elif name.endswith(("conv1d.weight", "dt_bias", "router.scale")):
                parameter.normal_(0, 1)
            elif name.endswith("A_log"):
                parameter.uniform_(-4, 1)  # Some heads remember for dozens of tokens.
            else:
                parameter.normal_(0, 1.5 / config.get_text_config().hidden_size ** 0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2)
            elif name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2)
    return model


def make_model(
    folder, family="llama", dtype=torch.float32, shard_size="1GB", seed=0, fused=False, **config
):
    """`fused` saves the tensors as they are in memory, rather than as the family was published."""
    model = random_model(AutoConfig.for_model(family, **{**SHAPE, **config}), seed).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return folder


def load(folder, **options):
    # Only eager attention has soft caps, and only eager experts take any width.
    options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
    loader = auto_class(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, **options).eval()


def some_tokens(count, seed=0, vocabulary=256):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocabulary, (count,), generator=generator).tolist()


@torch.no_grad()
def their_logits(model, tokens, prefill=None):
    result = model(torch.tensor([tokens[:prefill]]))
    rows = [result.logits[0]]
    for token in tokens[len(rows[0]) :]:
        result = model(torch.tensor([[token]]), cache=result.past_key_values)
        rows.append(result.logits[0])
    return torch.cat(rows)


def their_greedy(model, tokens, count, **options):
    ids = torch.tensor([tokens])
    found = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return found[0, len(tokens) :].tolist()


def our_logits(folder, tokens, scratch, *flags, **options):
    output = scratch / "logits.safetensors"
    run(
        "logits",
        folder,
        "--tokens",
        ",".join(map(str, tokens)),
        "--output",
        output,
        "--overwrite",
        *flags,
        **options,
    )
    return load_file(output)["logits"].clone()


def largest_error(ours, theirs):
    assert ours.shape == theirs.shape
    return (ours - theirs).abs().max().item()


def mean_kl(expected, found):
    expected, found = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def edit_json(path, drop=(), **changes):
    values = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({k: v for k, v in values.items() if k not in drop}))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
