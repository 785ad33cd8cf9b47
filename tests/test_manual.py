"""The README and docs: examples run, links resolve, and all that is public is named."""

import re
import sys
import types

import pytest
from support import ROOT

import nnops
from nnops import backend as K
from nnops import interop, nnet, training

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    text = page.read_text()
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        try:
            exec(compile(lines_before + example[1], str(page), "exec"), vars(module))
        except ImportError as error:
            if not re.search(r"\b(torch|onnx|onnxruntime|h5py|matplotlib|sklearn)\b", str(error)):
                raise
            pytest.skip(str(error))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


MODULES = [nnops, nnops.errors, nnops.settings, K, nnet, training, interop]
MODULES += [K.role, K.initializers, K.regularizers, K.losses, K.metrics, K.optimizers, K.schedules]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_name_exists_and_is_documented(module):
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert [name for name in module.__all__ if name not in words or not hasattr(module, name)] == []
