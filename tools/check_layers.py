"""Check that each place in the package imports only from those before it, and without cycles.

Late and type-only imports count. `from package import name` imports the module of that name if
there is one, and otherwise the package's `__init__`.
"""

import ast
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).resolve().parent.parent / "nnops"
LAYERS = [
    {"__init__", "errors", "cpus", "settings", "roles", "validate", "files", "moved"},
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
# The one exception: `Tensor`'s operators and methods import, when called, the code behind them.
OPERATORS = Path("graph/tensor.py")


class Import(NamedTuple):
    file: Path  # this and `imported` are relative to the package
    line: int
    imported: Path
    is_late: bool


def imports_in(package: Path, file: Path) -> Iterator[Import]:
    tree = ast.parse((package / file).read_bytes())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    late = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [file_of(package, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = (package.name, *file.parts)[: -node.level] if node.level else ()
            source = ".".join([*parents, *filter(None, [node.module])])
            modules = [
                file_of(package, f"{source}.{alias.name}") or file_of(package, source)
                for alias in node.names
            ]
        else:
            continue
        for imported in dict.fromkeys(filter(None, modules)):
            yield Import(file, node.lineno, imported, node in late)


def file_of(package: Path, module: str) -> Path | None:
    top, *parts = module.split(".")
    for file in (Path(*parts, "__init__.py"), Path(f"{'/'.join(parts)}.py")):
        # By listing, since on some file systems `Tensor.py` would find tensor.py.
        if top == package.name and package / file in (package / file).parent.glob("*.py"):
            return file
    return None


def place_of(file: Path) -> str:
    return file.parts[0].removesuffix(".py")


def is_behind_operators(found: Import) -> bool:
    return found.file == OPERATORS and place_of(found.imported) in ("graph", "backend")


def cycles(imports: list[Import]) -> Iterator[list[Import]]:
    """Cycles that share no import, until none is left."""
    edges = {(i.file, i.imported): i for i in imports}
    while True:
        sorter: TopologicalSorter[Path] = TopologicalSorter()
        for file, imported in edges:
            sorter.add(imported, file)
        try:
            return sorter.prepare()
        except CycleError as error:
            yield [edges.pop(edge) for edge in pairwise(error.args[1])]


def violations(package: Path) -> Iterator[str]:
    files = sorted(path.relative_to(package) for path in package.rglob("*.py"))
    imports = [found for file in files for found in imports_in(package, file)]
    imports = [i for i in imports if not (i.is_late and is_behind_operators(i))]
    for place in sorted(set(map(place_of, files)) - set(RANK)):
        yield f"{package.name}/{place} is in no layer"
    for file, line, imported, _ in imports:
        place, other = place_of(file), place_of(imported)
        if RANK.get(other, 0) > RANK.get(place, len(LAYERS)):
            yield f"{package.name}/{file}:{line}: {place} imports {other}, which comes after it"
    for cycle in cycles(imports):
        steps = [f"{step.file}:{step.line}" for step in cycle]
        yield f"import cycle: {' -> '.join(steps)} -> {cycle[0].file}"


if __name__ == "__main__":
    found = list(violations(PACKAGE))
    print("\n".join(found) or "Imports follow the layers, and form no cycle.")
    sys.exit(bool(found))
