"""The options that are written NAME=VALUE."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnops.cli.arrays import read_array
from nnops.errors import ArgumentError


def constants(texts: list[str]) -> dict[str, Any]:
    return _by_name(texts, "--constant", _constant)


def shapes(texts: list[str]) -> dict[str, list[int | None]]:
    return _by_name(texts, "--input-shape", _shape)


def hints(texts: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    prefixes: list[str] = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise ArgumentError(f"a hint is written NAME=VALUE, got {text!r}")
        if name == "prefix" and not value.startswith("["):  # not parsed: a layer may be called 0
            prefixes.append(value)
        elif name in given:
            raise ArgumentError(f"the hint {name} is given twice")
        else:
            given[name] = _value(value)
    if prefixes and "prefix" in given:
        raise ArgumentError("give the hint prefix once for each name, or once as a list")
    return given | ({"prefix": prefixes if prefixes[1:] else prefixes[0]} if prefixes else {})


def _value(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _by_name(texts: list[str], option: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    given = {}
    for text in texts:
        name, equals, value = text.rpartition("=")
        if not equals or name in given:
            raise ArgumentError(f"{option} is written NAME=VALUE, once for each name; got {text!r}")
        given[name] = parse(value)
    return given


def _constant(text: str) -> Any:
    if text.endswith(".npy"):
        return read_array(Path(text))
    try:
        return json.loads(text.lower())
    except ValueError:
        raise ArgumentError(
            f"a constant is a number, a list in brackets or a .npy file, got {text!r}"
        ) from None


def _shape(text: str) -> list[int | None]:
    sizes = [size.strip() for size in text.split(",") if text]
    if not all(size.isdecimal() or size.lower() in ("?", "none") for size in sizes):
        raise ArgumentError(f"a shape is written like 1,?,80, with ? for any size; got {text!r}")
    return [int(size) if size.isdecimal() else None for size in sizes]
