"""Tiny models whose tokenizer has a token for each byte and for a few tags."""

from tiny import edit_weights, make_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

TAGS = ["<bos>", "<eos>", "<end>", "<user>", "<assistant>", "<system>", "<tool>", "<done>"]
VOCABULARY = 272
CHAT = (
    "<bos>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_tokenizer(folder, template=CHAT, tags=TAGS, eos="<eos>"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tags)
    start = [("<bos>", backend.token_to_id("<bos>"))]
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=start)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=eos, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def byte_model(folder, template=CHAT, **config):
    """Its tokenizer."""
    make_model(folder, vocab_size=VOCABULARY, num_hidden_layers=1, **config)
    return save_tokenizer(folder, template)


def make_recite(folder, ids):
    """Rewires the model so that each of `ids` is followed by the next."""

    def rewire(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(1 if "norm" in name else 0)
        for place, token in enumerate(ids[:-1]):
            tensors["model.embed_tokens.weight"][token, place] = 1
            tensors["lm_head.weight"][ids[place + 1], place] = 1

    assert len(set(ids[:-1])) == len(ids) - 1
    edit_weights(folder, rewire)
