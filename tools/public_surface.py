"""The public names and signatures as data, and the ways in which a later one may differ."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import typer

from nnops import backend as K
from nnops import nnet as N
from nnops.cli.commands import app

MODULES = ["nnops", "nnops.settings", "nnops.errors", "nnops.backend", "nnops.nnet"]
MODULES += ["nnops.training", "nnops.interop"]
IN_BACKEND = ["role", "initializers", "regularizers", "losses", "metrics", "optimizers"]
# What users write or call, though the name starts with an underscore.
PROTOCOL = re.compile(
    r"_(initialize|apply|transpose|rule)|__(call|len|iter|getitem|contains|enter|exit|neg|pos|abs"
    r"|invert|[lg][te]|r?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor))__"
)

# A parameter is written as in source: `a`, `a=1`, `*args`, `**options`, and the marks `/` and `*`.
Surface = dict[str, list[str] | None]


def _public() -> dict[str, Any]:
    modules = {name: importlib.import_module(name) for name in MODULES}
    modules |= {f"nnops.backend.{name}": getattr(K, name) for name in IN_BACKEND}
    return {
        f"{path}.{name}": getattr(module, name)
        for path, module in modules.items()
        for name in module.__all__
    }


def homes() -> list[str]:
    """Where pickles look for each public class and function, as `module:name`."""
    held = [x for x in _public().values() if isinstance(x, type) or inspect.isfunction(x)]
    return sorted({f"{x.__module__}:{x.__qualname__}" for x in held if "<" not in x.__qualname__})


def surface() -> Surface:
    """Each public name, with its parameters if it is called."""
    found = dict(_commands())
    for name, value in _public().items():
        found[name] = _parameters(getattr(value, "_draw", value))
        found |= _members(name, value) if isinstance(value, type) else ()
    found |= _members("op.config", type(N.Flatten().config))
    found |= _members("tensor.shape", type(K.placeholder(()).shape))
    return found


def _members(path: str, cls: type) -> Iterator[tuple[str, list[str] | None]]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("nnops")]
    for name in sorted({name for base in ours for name in vars(base)}):
        member = inspect.getattr_static(cls, name)
        is_public = not name.startswith("_") or PROTOCOL.fullmatch(name)
        if is_public and not inspect.ismemberdescriptor(member):
            yield f"{path}.{name}", _parameters(getattr(cls, name))
            if isinstance(member, property) and member.fset:
                yield f"{path}.{name} can be set", None
    for base in cls.__mro__[1:-1]:
        if issubclass(base, Exception | K.role.Role) or base is N.NNOps or base is N.CudnnRNN:
            yield f"{path} is a {base.__name__}", None


def _parameters(value: Any) -> list[str] | None:
    if isinstance(value, type):
        value = value.__init__
    if not inspect.isroutine(value) or inspect.ismethoddescriptor(value):
        return None
    plain = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _Shown(p.default)
        )
        for p in inspect.signature(value).parameters.values()
    ]
    return [p.replace("\0", ",") for p in str(inspect.Signature(plain))[1:-1].split(", ") if p]


class _Shown:
    """A default, in words that name no address and no module, and hold no comma."""

    def __init__(self, value: Any) -> None:
        text = value.__name__ if inspect.isroutine(value) else repr(value)
        self._text = re.sub(r"<.* at 0x\w+>", "<object>", text).replace(",", "\0")

    def __repr__(self) -> str:
        return self._text


def _commands() -> Iterator[tuple[str, list[str] | None]]:
    root: Any = typer.main.get_command(app)
    for path, command in {
        "nnops": root,
        **{f"nnops {k}": c for k, c in root.commands.items()},
    }.items():
        arguments, options = [], []
        for parameter in command.params:
            suffix = "" if parameter.required else f"={parameter.default}"
            if parameter.param_type_name == "argument":
                arguments.append(f"{'many' if parameter.nargs < 0 else 'one'}{suffix}")
                continue
            options += [flag + suffix for flag in (*parameter.opts, *parameter.secondary_opts)]
        yield f"$ {path}", [*arguments, "/", "*", *options]


def breaks(old: Surface, new: Surface) -> list[str]:
    """What a program written against `old` could trip over."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name, before in old.items():
        after = new.get(name, before)
        if before is not None and (after is None or not _takes_same_calls(before, after)):
            found.append(f"{name} took ({', '.join(before)}), and takes ({', '.join(after or ())})")
    return found


def _takes_same_calls(before: list[str], after: list[str]) -> bool:
    (was_placed, was_named), (placed, named) = _split(before), _split(after)
    takes_rest = any(re.match(r"\*\w", p) for p in before)
    pairs = [
        *zip(was_placed, [*placed, *[None] * len(was_placed)], strict=False),
        *((p, named.get(name)) for name, p in was_named.items()),
    ]
    kept = {new for _, new in pairs}
    return (
        # A required parameter may have become optional.
        all(new is not None and old in (new, new.partition("=")[0]) for old, new in pairs)
        and all("=" in p for p in {*placed, *named.values()} - kept)
        and _stars(before) <= _stars(after)
        and not (takes_rest and len(placed) > len(was_placed))
    )


def _split(parameters: list[str]) -> tuple[list[str], dict[str, str]]:
    """Those that can be given by position, and those that can be given by name."""
    end = next((i for i, p in enumerate(parameters) if p.startswith("*")), len(parameters))
    start = parameters.index("/") + 1 if "/" in parameters else 0
    named = {p.partition("=")[0]: p for p in parameters[start:] if not p.startswith("*")}
    return [p for p in parameters[:end] if p != "/"], named


def _stars(parameters: list[str]) -> set[int]:
    return {p.count("*", 0, 2) for p in parameters if re.match(r"\*+\w", p)}
