"""The README and the manual: examples run, links and names resolve, and the public is explained."""

import functools
import inspect
import re
import sys
import types

import pytest
from support import ROOT, run_python

import nnops
from nnops import backend as K
from nnops import interop, training
from nnops import nnet as N

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OPTIONAL = "h5py|keras|matplotlib|onnx|onnxruntime|onnxscript|pandas|sklearn|statsmodels|torch"
MODULES = [nnops, nnops.errors, nnops.settings, K, N, training, interop]
MODULES += [K.role, K.initializers, K.regularizers, K.losses, K.metrics, K.optimizers, K.schedules]


def place(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    return page.read_text(encoding="utf-8")


def unresolved(text, modules):
    """The dotted names in `text` that start with a key of `modules`, and do not exist there."""
    names = re.findall(rf"(?<![\w./])({'|'.join(modules)})((?:\.(?!md\b)[A-Za-z_]\w*)+)", text)
    lookup = lambda value, name: getattr(value, name, None)  # noqa: E731
    return [
        root + path
        for root, path in names
        if functools.reduce(lookup, path.split(".")[1:], modules[root]) is None
    ]


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(text_of(p))], ids=place)
def test_examples_run(page, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    text = text_of(page)
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        try:
            exec(compile(lines_before + example[1], str(page), "exec"), vars(module))
        except ImportError as error:
            if not re.search(rf"\b({OPTIONAL})\b", str(error)):
                raise
            pytest.skip(str(error))


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=place)
def test_links_resolve(page):
    """`make docs` checks those of the manual."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = ROOT / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=place)
def test_the_names_and_examples_that_a_page_mentions_exist(page):
    text = text_of(page)
    assert unresolved(text, {"K": K, "N": N, "training": training, "interop": interop}) == []
    assert [
        p for p in re.findall(r"\b(?:examples|tools)/\w+\.py", text) if not (ROOT / p).exists()
    ] == []


def test_the_names_from_keras_and_pytorch_exist():
    keras, torch = pytest.importorskip("keras"), pytest.importorskip("torch")
    text = text_of(ROOT / "docs" / "guide" / "from-keras-and-pytorch.md")
    modules = {"keras": keras, "layers": keras.layers, "torch": torch, "nn": torch.nn}
    assert unresolved(text, modules) == []


def test_the_norms_have_the_defaults_of_keras_as_the_guide_says():
    layers = pytest.importorskip("keras").layers
    batch_norm = layers.BatchNormalization()
    assert N.BatchNorm().momentum == batch_norm.momentum
    assert N.BatchNorm().epsilon == batch_norm.epsilon
    assert N.LayerNorm().epsilon == layers.LayerNormalization().epsilon


def test_the_guide_lists_every_example():
    text = text_of(ROOT / "docs" / "guide" / "examples.md")
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in text] == []


def public(module):
    """Each public function and class of `module`, and their public methods and properties."""
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value):
            yield name, value
        if inspect.isclass(value):
            for member, _ in inspect.getmembers(value):
                found = inspect.getattr_static(value, member)
                if member[0] != "_" and isinstance(found, (property, types.FunctionType)):
                    yield f"{name}.{member}", getattr(value, member)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring(module):
    missing = [
        name
        for name, value in public(module)
        if not (inspect.getdoc(value) if "." in name else value.__doc__)
    ]
    assert missing == []


@pytest.mark.slow
def test_the_reference_shows_every_public_name(tmp_path):
    pytest.importorskip("mkdocstrings")
    run_python("from mkdocs.__main__ import cli; cli()", "build", "-d", tmp_path, cwd=ROOT)
    pages = " ".join(map(text_of, tmp_path.glob("reference/*.html")))
    shown = set(re.findall(r' id="nnops[\w.]*\.(\w+)"', pages))
    names = {name for module in MODULES for name, _ in public(module) if "." not in name}
    assert names - shown == set()
