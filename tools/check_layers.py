"""Check that each place in the package imports only from those before it."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent / "nnops"
LAYERS = [
    {"settings", "errors", "roles", "validate", "files"},
    {"graph"},
    {"kernels"},
    {"engines"},
    {"backend"},
    {"module"},
    {"ops"},
    {"archive"},
    {"nnet"},
    {"training", "interop"},
    {"cli", "__main__"},
]
RANK = {place: rank for rank, places in enumerate(LAYERS) for place in places}
RANK["__init__"] = 0  # so that `import nnops` stays light


def imported_places(path: Path) -> Iterator[tuple[int, str]]:
    """The line and the place of each import from the package, late ones included."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = path.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            module = ".".join([*parents, *filter(None, [node.module])])
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            if parts[0] == PACKAGE.name and len(parts) > 1 and parts[1] in RANK:
                yield node.lineno, parts[1]


def violations() -> Iterator[str]:
    for path in sorted(PACKAGE.rglob("*.py")):
        place = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        shown = path.relative_to(PACKAGE.parent)
        if place not in RANK:
            yield f"{shown}: {place} is in no layer"
            continue
        for line, imported in imported_places(path):
            if RANK[imported] > RANK[place]:
                yield f"{shown}:{line}: {place} imports {imported}, which comes after it"


if __name__ == "__main__":
    found = list(violations())
    print("\n".join(found) or "Imports follow the layers.")
    sys.exit(bool(found))
