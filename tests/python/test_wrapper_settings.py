"""What generation takes from the text model of a multimodal wrapper."""

import json

from families import make_wrapped
from program import run_rows, write_rows
from tiny import FLOAT, edit_json, some_tokens


def test_the_end_token_is_the_text_models_unless_the_wrapper_has_one(tmp_path):
    folder = make_wrapped(tmp_path / "model", "llava", "llama")
    (folder / "generation_config.json").unlink()
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": some_tokens(5)}])

    def answer():
        (row,) = run_rows("generate", folder, "--input", rows, "--max-new-tokens", 8, *FLOAT)
        return row["token_ids"]

    endless = answer()
    first, second, *_ = dict.fromkeys(endless)
    config = folder / "config.json"
    text = json.loads(config.read_text())["text_config"]
    edit_json(config, text_config={**text, "eos_token_id": first})
    assert answer() == [first]
    edit_json(config, eos_token_id=second)
    assert answer() == endless[: endless.index(second) + 1]
