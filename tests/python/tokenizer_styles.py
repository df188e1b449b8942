"""Small tokenizers built like those of the model families, and texts that are hard on them."""

# ruff: noqa: SIM905 (as list literals, these would take a line for each word)

import functools
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

FRAGMENTS = [
    *"the The THE tokenizer streams HTTPServer camelCase a b ab abab aaaa I x_y snake_case".split(),
    *"'s 'S 't 'RE 've 'm 'll 'D 'ſ don't ’s 0 7 42 1234567 3.14 ² ½ Ⅷ ٣٤ ９".split(),
    *'. ... , ! ?! / // ( ) [] {} < > <| |> $ + = _ - # @ \\ " € © ， 。 「 …'.split(),
    *"é e\u0301 \u0301 a\u0323\u0307 a\u0307\u0323 Å \u212b ǅ ʰ ß İ ﬁ \u0958 \u0344".split(),
    *"привет Мир λόγος 中文 漢字 ひらがな カタカナ ｶﾞ 한글 \u1112\u1161\u11ab \u11a7".split(),
    *"हिन्दी مرحبا ไทย 😀 👩\u200d💻 🇫🇷 \U0001fae8 \U0001fae9 \U00031350 \U0010ffff".split(),
    *"▁ ▁▁ Ġ Ċ <0x41> \ufffd \ufeff \u200b \u180e \x00 \x7f \xad".split(),
    *[" "] * 30,
    *["  ", "    ", "\n", "\n", "\n\n", "\r\n", "\r", "\t", " \n ", "\x0b", "\x0c", "\x1c"],
    *["\x85", "\xa0", "\u2003", "\u2028", "\u3000"],
]


def generate_text(rng, extra=(), most=40):
    def fragment():
        roll = rng.random()
        if roll < 0.15 and extra:
            token = rng.choice(extra)
            return token if roll < 0.12 else token[: rng.randrange(len(token))]
        if roll > 0.97:
            return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
        return rng.choice(FRAGMENTS) * (rng.randrange(2, 20) if roll > 0.94 else 1)

    return "".join(fragment() for _ in range(rng.randrange(most)))


@functools.cache
def trained(byte_level):
    """Vocabulary and merges. Some merges span words, so a wrong split shows in the ids."""
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        tokenizer.normalizer = norm.Replace(" ", "▁")
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        options = {"limit_alphabet": 110, "special_tokens": ["<unk>", "<s>", "</s>", *byte_tokens]}
    corpus = ["".join(rng.choices(FRAGMENTS, k=6)) for _ in range(4000)]
    trainer = trainers.BpeTrainer(vocab_size=2500, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def split(pattern):
    return pre.Split(Regex(pattern), "isolated")


def frame(tokenizer, template):
    names = [name for name in template.split() if name != "$A"]
    tokens = [(name, tokenizer.token_to_id(name)) for name in names]
    return processors.TemplateProcessing(single=template, special_tokens=tokens)


def byte_level(*splits, normalizer=None, ignore_merges=False):
    vocab, merges = trained(True)
    # Without the last merges, some tokens are reached only through ignore_merges.
    tokenizer = Tokenizer(models.BPE(vocab, merges[:-300], ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([*splits, spell])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|begin|>", "<|end|>", "<｜end▁of▁turn｜>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False), "<tool call>"])
    offsets = processors.ByteLevel(trim_offsets=False)
    tokenizer.post_processor = processors.Sequence([offsets, frame(tokenizer, "<|begin|> $A")])
    return tokenizer


def sentencepiece(normalizer=None, pre_tokenizer=None, strip=True, added=(), **options):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, **options}
    tokenizer = Tokenizer(models.BPE(*trained(False), **options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens(list(added))
    tokenizer.post_processor = frame(tokenizer, "<s> $A </s>")
    return tokenizer


def llama2(*added):
    return sentencepiece(norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), added=added)


SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"


def words(digits):
    contractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    return split(rf"{contractions}|{LEAD}\p{{L}}+|{digits}|{SYMBOLS}[\r\n]*|{SPACES}")


STYLES = {
    "llama2": llama2,
    "llama2-normalized-tokens": lambda: llama2(AddedToken("<s>", normalized=True, special=True)),
    "llama3": lambda: byte_level(words(r"\p{N}{1,3}"), ignore_merges=True),
    "mistral": lambda: sentencepiece(pre_tokenizer=pre.Metaspace("▁", "first", split=False)),
    "tekken": lambda: byte_level(
        split(rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"),
        ignore_merges=True,
    ),
    "qwen2": lambda: byte_level(words(r"\p{N}"), normalizer=norm.NFC()),
    "phi3": lambda: llama2(
        *(AddedToken(t, rstrip=True, normalized=False, special=True) for t in ["</s>", "<|end|>"])
    ),
    "gemma": lambda: sentencepiece(
        norm.Replace(" ", "▁"),
        pre.Split(" ", "merged_with_previous"),
        strip=False,
        added=[AddedToken(c * n, normalized=False) for c in "\n\t▁" for n in range(2, 9)],
    ),
    "deepseek-v2": lambda: byte_level(
        *map(
            split, [r"[\r\n]", r"\s?\p{L}+", r"\s?[!-/:-~！-／‘-‟　-。]+", r"\s+$", "[一-龥가-퟿]+"]
        ),
        pre.Digits(individual_digits=True),
    ),
    "deepseek-v3": lambda: byte_level(
        split(r"\p{N}{1,3}"),
        split("[一-龥぀-ゟ゠-ヿ]+"),
        split(
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
        ),
        normalizer=norm.Sequence([]),
    ),
}

PATTERNS = [
    *r"\w+|[^\w\s]+ \W \d{2}? \D\d \b \B. ^. .$ \A.. .\z .\Z \s* a* [\S\n]{,3} \h+ \v".split(),
    *r"\p{N}{1,2}+ (?:ab){2}+ (a|b)+?b \p{Han}+ \P{L}+ \p{^Lu}{2} [^\P{Ll}a] (?<=a)b".split(),
    *r"(?<!\s)\s (?i)the|ab \x61+ \x{301} \u4e2d [\s-] []a] a{ (?>a+)b \S++ [\t-\r]".split(),
]


def random_pattern(rng):
    return Regex(rng.choice(PATTERNS)) if rng.random() < 0.7 else rng.choice([" ", "ab", "..", "▁"])


def random_tokenizer(rng):
    """Components in orders and with settings that no family uses."""

    def coin():
        return rng.random() < 0.5

    def some(makers):
        return [rng.choice(makers)() for _ in range(rng.randrange(3))]

    def scheme():
        return rng.choice(["always", "first", "never"])

    behaviors = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
    normalizers = [
        lambda: rng.choice([norm.NFC, norm.NFD, norm.NFKC, norm.NFKD])(),
        lambda: norm.Prepend("▁"),
        lambda: norm.Replace(rng.choice([" ", "ab", Regex(" {2,}")]), rng.choice(["▁", "b "])),
        lambda: norm.Replace(Regex(r"[\r\t]"), ""),
    ]
    pre_tokenizers = [
        *[lambda: pre.Split(random_pattern(rng), rng.choice(behaviors), coin())] * 3,
        lambda: pre.Digits(coin()),
        lambda: pre.ByteLevel(add_prefix_space=coin(), use_regex=coin()),
    ]
    decoder_steps = [
        decoders.ByteFallback,
        decoders.ByteLevel,
        decoders.Fuse,
        lambda: decoders.Metaspace("▁", scheme()),
        lambda: decoders.Replace(random_pattern(rng), rng.choice(["", "_"])),
        lambda: decoders.Strip(rng.choice("▁a"), rng.randrange(3), 0),
    ]
    flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    contents = rng.sample(["<a>", "<a>b", "the", "é", "中", "\n\nx", "x_y ", "<|end|>"], 4)
    metaspace = [pre.Metaspace("▁", scheme(), coin())] * coin()
    tokenizer = sentencepiece(
        norm.Sequence(some(normalizers)),
        pre.Sequence(metaspace + some(pre_tokenizers)),
        added=[AddedToken(content, **{flag: coin() for flag in flags}) for content in contents],
        fuse_unk=coin(),
        byte_fallback=coin(),
        ignore_merges=coin(),
    )
    tokenizer.decoder = rng.choice([None, *[decoders.Sequence(some(decoder_steps) * 2)] * 5])
    file = json.loads(tokenizer.to_str())
    if coin():
        file["model"]["unk_token"] = None
    if coin():  # Some characters fall back to bytes, and some cannot.
        file["model"]["vocab"]["gone"] = file["model"]["vocab"].pop("<0xE2>")
    return Tokenizer.from_str(json.dumps(file))
