"""`plan --html`."""

import re
import shutil
from html.parser import HTMLParser

import pytest
from program import run_json

TAGS = {"html", "meta", "style", "title", "h1", "h2", "h3", "p", "pre", "div", "span", "i"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))
        assert {element["tag"] for element in self.elements} <= TAGS
        names = {name for element in self.elements for name in element}
        assert not names & {"src", "href"} and not any(name.startswith("on") for name in names)

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self.text += data

    def stretches(self, kind):
        """Where each begins and how wide it is, as shares of its track."""
        styles = [e["style"] for e in self.elements if e.get("class") == kind and "style" in e]
        return [
            float(share) / 100 for style in styles for share in re.findall(r":([\d.]+)%", style)
        ]


def draw(model, scratch, *flags, **options):
    plan = run_json("plan", model, "--html", scratch / "plan.html", *flags, **options)
    return plan, Page(scratch / "plan.html")


def test_memory_is_to_scale_and_each_block_has_its_home(llama, tmp_path):
    plan, page = draw(llama, tmp_path, "--max-memory", "cpu:0=330KiB,cpu:1=330KiB", "--context", 16)
    expected = [
        device[key] / device["budget_bytes"]
        for device in plan["devices"]
        for key in ("weights_bytes", "kv_cache_bytes")
    ]
    assert page.stretches("cache") == pytest.approx(expected, abs=1e-4)
    blocks = [element for element in page.elements if "title" in element]
    assert dict(block["title"].split(",")[0].split(": ") for block in blocks) == plan["device_map"]
    assert len({block["style"].split(";")[0] for block in blocks}) == 3


def test_shards_are_to_scale(llama, tmp_path):
    plan, page = draw(llama, tmp_path, "--tp", 3)
    expected = [0, 1] * 3
    for axis, whole in [("query_heads", 4), ("kv_heads", 2), ("ffn", 128)]:
        for begin, end in (rank[axis] for rank in plan["tensor_parallel"]["ranks"]):
            expected += [begin / whole, (end - begin) / whole]
    assert page.stretches("cut") == pytest.approx(expected, abs=1e-4)


def test_a_plan_that_does_not_fit_is_drawn_too(llama, tmp_path):
    plan, page = draw(llama, tmp_path, "--max-memory", "cpu=300KiB", "--no-offload", status=3)
    assert page.stretches("over") and f"({plan['shortfall_bytes']} bytes) short" in page.text


def test_a_folders_name_stays_text(llama, tmp_path):
    name = "\"'><script src=x onload=y>&amp;"
    folder = shutil.copytree(llama, tmp_path / name)
    _, page = draw(folder, tmp_path)
    assert str(folder) in page.text
