"""The examples in the README, the manual and the docstrings run, and what they point at exists."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import robustops

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("robustops/**/*.py"))
}
BLOCK = re.compile(r"^(<!-- not run -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = BLOCK.findall(read(page)), {"__name__": "__main__"}
    assert len(blocks) == read(page).count("```py")
    for is_skipped, block in blocks:
        code = compile(block, page.name, "exec")
        if not is_skipped:
            exec(code, names)


@each_page
def test_links_and_paths(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    paths = re.findall(r"[` ]((?:bench|csrc|examples|scripts|tests)/[\w/.]*\w)", read(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("name", [name for name, path in SOURCES.items() if ">>>" in read(path)])
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": torch.nn, "robustops": robustops}
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs=names)
    source = read(SOURCES[name])
    assert failed == 0
    assert attempted >= source.count(">>> ") - source.count("doctest: +SKIP")


def test_the_api_page_lists_each_public_name_once():
    _, *parts = re.split(r"^## `(.*)`$", read(ROOT / "docs/api.md"), flags=re.MULTILINE)
    listed = {}
    for module, tables in zip(parts[::2], parts[1::2], strict=True):
        # A row's last cell is its description.
        cells = " ".join(re.findall(r"^\|(.*)\|.*\|$", tables, re.MULTILINE))
        listed[module] = sorted(re.findall(r"`(\w+)`", cells))
    exported = {
        name: set(importlib.import_module(name).__all__)
        for name, path in SOURCES.items()
        if "__all__" in read(path)
    }
    # A subpackage needs no list of its own if the package passes on all its names.
    assert listed == {
        name: sorted(names)
        for name, names in exported.items()
        if name == "robustops" or not names <= exported["robustops"]
    }
