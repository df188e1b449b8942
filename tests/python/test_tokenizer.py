"""The tokenizer against the `tokenizers` library."""

import functools
import itertools
import json
import random
import unicodedata
from string import ascii_letters

import pytest
from huggingface_hub import hf_hub_download
from program import SMOLLM2, run
from tokenizer_styles import (
    PATTERNS,
    STYLES,
    byte_level,
    generate_text,
    random_tokenizer,
    sentencepiece,
    split,
)
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

REAL = {"smollm2": SMOLLM2, "gpt2": "openai-community/gpt2"}
CATEGORIES = ["L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S"]


def ask(path, requests=()):
    """The driver's answers, of which the first is about loading."""
    lines = "".join(json.dumps(request) + "\n" for request in [{"load": str(path)}, *requests])
    output = run(program="tokenizer_driver", stdin=lines).stdout
    return [json.loads(line) for line in output.split("\n") if line]


def save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.fixture(scope="module", params=[*REAL, *STYLES])
def path(request, tmp_path_factory):
    if request.param in REAL:
        return hf_hub_download(REAL[request.param], "tokenizer.json")
    return save(STYLES[request.param](), tmp_path_factory.mktemp("style"))


def check_encoding(path, texts, chunks=(1, 2, 3, 7, 64)):
    oracle = Tokenizer.from_file(str(path))
    requests = [{"text": t, "chunk": c} for t, c in zip(texts, itertools.cycle(chunks))]
    answers = ask(path, requests)[1:]
    for request, answer in zip(requests, answers, strict=True):
        plain = oracle.encode_batch_fast([request["text"]], add_special_tokens=False)[0]
        shown = ascii(request)[:2000]
        assert answer["plain"] == plain.ids, shown
        assert answer["streamed"] == plain.ids, shown
        assert answer["framed"] == oracle.post_process(plain).ids, shown
    return answers


def check_decoding(path, sequences):
    oracle = Tokenizer.from_file(str(path))
    for ids, answer in zip(sequences, ask(path, [{"ids": s} for s in sequences])[1:], strict=True):
        assert answer["shown"] == oracle.decode(ids, skip_special_tokens=False), ids
        assert answer["hidden"] == oracle.decode(ids, skip_special_tokens=True), ids
        assert "".join(answer["chunks"]) == answer["shown"], ids


def check_generated(path, rng, count):
    oracle = Tokenizer.from_file(str(path))
    added = oracle.get_added_tokens_decoder()
    contents = [token.content for token in added.values()]
    texts = ["", " ", *contents, *(generate_text(rng, contents) for _ in range(count))]
    texts.append("".join(texts))
    sequences = [answer["framed"] for answer in check_encoding(path, texts)]
    # Low ids are bytes, which make broken characters. The highest are beyond the vocabulary.
    pools = [range(260), range(oracle.get_vocab_size() + 50), list(added)]
    for _ in range(count):
        sequences.append(
            [rng.choice(p) for p in rng.choices(pools, [6, 3, 1], k=rng.randrange(12))]
        )
    check_decoding(path, sequences)


def test_generated_texts_and_ids(path):
    check_generated(path, random.Random(1), 400)


@pytest.mark.parametrize("seed", range(40))
def test_generated_tokenizers(seed, tmp_path):
    rng = random.Random(seed)
    check_generated(save(random_tokenizer(rng), tmp_path), rng, 60)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_mean_what_they_do_in_oniguruma(pattern, tmp_path):
    rng = random.Random(2)
    texts = [generate_text(rng, ["ab", "a{", "]"]) for _ in range(100)]
    check_encoding(save(byte_level(split(pattern)), tmp_path), texts)


@pytest.mark.parametrize("path", ["smollm2", "llama2", "tekken", "deepseek-v2"], indirect=True)
def test_long_runs_take_near_linear_time(path):
    [answer] = check_encoding(path, ["a" * 200_000 + " " * 200_000 + "." * 200_000], chunks=[50])
    assert answer["all_seconds"] < 2


@pytest.mark.parametrize(
    ("tokenizer", "text"),
    [
        (lambda: byte_level(split("(?:a|b )+")), "ab " * 50_000),
        (STYLES["qwen2"], "a" + "\u0301\u0323" * 50_000),
    ],
    ids=["repeated group", "combining marks"],
)
def test_other_long_runs(tokenizer, text, tmp_path):
    [answer] = check_encoding(save(tokenizer(), tmp_path), [text], chunks=[50])
    assert answer["all_seconds"] < 2


@pytest.mark.parametrize("line", ["the tokenizer streams. ", "中文漢字。", "ไทย\n"])
def test_a_stream_holds_little_back(path, line):
    [answer] = check_encoding(path, [line * 2000], chunks=[100])
    assert answer["held_back"] < 300


@functools.cache
def all_characters():
    """Each character, but only a sample of the large uniform blocks."""
    uniform = [(0x3400, 0x9FFF), (0xAC00, 0xD7A3), (0xE000, 0xF8FF), (0x20000, 0x2F7FF)]
    uniform += [(0x17000, 0x187FF), (0x2FA20, 0x33FFF), (0xD800, 0xDFFF)]
    skipped = {code for first, last in uniform for code in range(first, last + 1)}
    return [chr(c) for c in range(0x34000) if c not in skipped or (c % 97 == 0 and c >> 11 != 27)]


def bytes_only(*steps, normalizer=None):
    vocab = {character: i for i, character in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.normalizer = normalizer
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, spell])
    return tokenizer


def in_lines(parts):
    return ["".join(parts[at : at + 200]) for at in range(0, len(parts), 200)]


@pytest.mark.parametrize("members", [*(rf"\p{{{name}}}" for name in CATEGORIES), r"\s", r"\w"])
def test_classes_hold_the_same_characters(members, tmp_path):
    keep = pre_tokenizers.Split(Regex(members + "+"), "removed", invert=True)
    check_encoding(save(bytes_only(keep), tmp_path), in_lines(all_characters()), chunks=[99])


@pytest.mark.parametrize("form", ["NFC", "NFKD"])
def test_normal_forms_of_all_characters(form, tmp_path):
    parts = []
    for character in all_characters():
        decomposed = unicodedata.normalize("NFD", character)
        if unicodedata.category(character) in ("Mn", "Mc", "Cn"):
            character = "\u0345" + character
        parts.append(character if decomposed == character[-1] else character + decomposed)
    tokenizer = bytes_only(normalizer=getattr(normalizers, form)())
    check_encoding(save(tokenizer, tmp_path), in_lines(parts), chunks=[99])


@pytest.mark.parametrize("fused", [False, True])
def test_strip_at_both_ends(fused, tmp_path):
    tokenizer = sentencepiece()
    tokenizer.add_tokens(["aaaxaaa", "xa", "ax"])
    tokenizer.decoder = decoders.Sequence([decoders.Fuse()] * fused + [decoders.Strip("a", 2, 2)])
    ids = [tokenizer.token_to_id(token) for token in ["aaaxaaa", "xa", "ax", "b"]]
    check_decoding(save(tokenizer, tmp_path), [list(s) for s in itertools.product(ids, repeat=3)])


def test_odd_but_valid_files(tmp_path):
    file = json.loads(STYLES["llama3"]().to_str())
    added, merges = file["added_tokens"], file["model"]["merges"]
    added[0]["id"] += 100
    added += [{**added[1], "special": False, "lstrip": True}, {**added[1], "content": ""}]
    file["model"]["merges"] = ["#version: 0.2", *map(" ".join, merges + merges[:40])]
    (tmp_path / "tokenizer.json").write_text(json.dumps(file, sort_keys=True))
    check_generated(tmp_path / "tokenizer.json", random.Random(3), 100)


def smollm2_file():
    return json.loads(Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json")).to_str())


def densest_file():
    """As in Gemma, every split of a token is a merge, and thousands of tokens are added."""
    file = smollm2_file()
    words = ["".join(w) for n in (1, 2, 3) for w in itertools.product(ascii_letters, repeat=n)]
    file["model"]["vocab"] = {word: i for i, word in enumerate(words)}
    file["model"]["merges"] = [[w[:at], w[at:]] for w in words for at in range(1, len(w))]
    file["added_tokens"] += [{**file["added_tokens"][0], "content": f"<{i}>"} for i in range(6000)]
    return file


@pytest.mark.parametrize(
    ("make_file", "indented"), [(smollm2_file, False), (smollm2_file, True), (densest_file, False)]
)
@pytest.mark.parametrize("pairs", [False, True])
def test_footprints_bound_resident_memory(make_file, indented, pairs, tmp_path):
    file = make_file()
    if not pairs:
        file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    layout = {"indent": 2} if indented else {"separators": (",", ":")}
    text = json.dumps(file, ensure_ascii=False, **layout)
    (tmp_path / "tokenizer.json").write_text(text, encoding="utf-8")
    [load] = ask(tmp_path / "tokenizer.json")
    measured = [load["peak"], load["resident"]]
    for real, counted, by_size in zip(measured, load["counted"], load["by_size"], strict=True):
        assert real <= counted <= by_size
        assert counted - real < 2.5 * 2**20
