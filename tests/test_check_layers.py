"""The check of layers and import cycles, on a made-up package."""

import re

import pytest
from check_layers import violations

SOUND = {
    "__init__.py": "from toy import settings",
    "settings.py": "import os.path\nfrom toy import errors",
    "errors.py": "",
    "graph/__init__.py": "from toy.graph.tensor import Tensor",
    "graph/tensor.py": "def add():\n    from toy.graph import compose",
    "graph/compose.py": "from .tensor import Tensor",
    "ops/__init__.py": "from toy.ops.dense import Dense",
    "ops/dense.py": "from toy.graph import Tensor\nfrom toy.ops import shared",
    "ops/shared.py": "",
}


def found_with(folder, changes):
    for name, text in (SOUND | changes).items():
        (folder / "toy" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "toy" / name).write_text(text)
    return list(violations(folder / "toy"))


def test_a_sound_package_passes(tmp_path):
    assert found_with(tmp_path, {}) == []


def test_an_import_from_a_later_place_and_a_place_in_no_layer(tmp_path):
    changes = {"graph/tensor.py": "def f():\n    import toy.ops.shared", "misc.py": ""}
    assert found_with(tmp_path, changes) == [
        "toy/misc is in no layer",
        "toy/graph/tensor.py:2: graph imports ops, which comes after it",
    ]


@pytest.mark.parametrize(
    "file, text, others",
    [
        ("ops/shared.py", "import toy.ops.dense", ["ops/dense.py"]),
        ("ops/shared.py", "def f():\n    from . import dense", ["ops/dense.py"]),
        ("ops/shared.py", "if TYPE_CHECKING:\n    from ..ops.dense import Dense", ["ops/dense.py"]),
        ("ops/shared.py", "from toy.ops import Dense", ["ops/__init__.py", "ops/dense.py"]),
        ("errors.py", "import toy", ["__init__.py", "settings.py"]),
        ("graph/tensor.py", "from toy.graph import compose", ["graph/compose.py"]),
    ],
)
def test_each_kind_of_import_closes_a_cycle(tmp_path, file, text, others):
    (message,) = found_with(tmp_path, {file: text})
    assert message.startswith("import cycle: ")
    assert sorted(re.findall(r"(\S+):\d+", message)) == sorted([file, *others])
