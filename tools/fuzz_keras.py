"""Import mutants of the tests' Keras models. Each must be refused, or run and save.

    python tools/fuzz_keras.py [COUNT] [SEED]

A mutant has one to three values of its config replaced, removed or swapped, or some bytes of its
file changed. A failure is any other exception, or a mutant that takes over ten seconds.
"""

import copy
import json
import math
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nnops
from nnops import interop
from nnops import nnet as N
from nnops.errors import IncompatibleWeightsError, NNOpsError
from nnops.graph.traversal import tensors_in, topological_order
from nnops.interop.keras.layers.base import LAYERS
from nnops.interop.keras.saved import open_model

DATA = Path(__file__).resolve().parents[1] / "tests" / "data"
VALUES = (
    *(None, True, False, 0, 1, -1, 2, 7, 2**31 - 1, 2**63, 10**30, 0.5, -1e30, float("nan")),
    *("", "same", "causal", "channels_first", "float64", "int8_from_float32", "relu", "../x"),
    *([], [0], [1, 1], [-1, -1], [[2**30, 2**30]], [None], {}, {"class_name": "__lambda__"}),
)
MAX_RUN = 10**6  # elements in any tensor of a mutant that is run


def originals() -> list[tuple[Path, Any]]:
    """Each file with weights, and its model's config."""
    found = []
    for path in sorted([*DATA.glob("keras2/*"), *DATA.glob("foreign/keras*/*")]):
        if path.suffix in (".h5", ".keras") and "weights" not in str(path.relative_to(DATA)):
            with open_model(path, None) as saved:
                version = ".".join(map(str, saved.version))
                found.append((path, saved.config | {"keras_version": version}))
    return found


def slots(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container in a config with each of its keys, apart from those of initializers."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if not str(key).endswith("_initializer"):
                yield value, key
                yield from slots(value[key])


def mutated(config: Any, rng: random.Random) -> Any:
    config = copy.deepcopy(config)
    for _ in range(rng.randint(1, 3)):
        (owner, key), (other, other_key) = rng.choices(list(slots(config)), k=2)
        choice = rng.random()
        if key == "class_name":
            owner[key] = rng.choice(sorted(LAYERS))
        elif choice < 0.15:
            del owner[key]
        else:
            owner[key] = copy.deepcopy(other[other_key] if choice < 0.3 else rng.choice(VALUES))
    return config


def outcome(source: Path, weights: Path | None) -> str:
    try:
        model = interop.import_model(source, weights=weights)
    except IncompatibleWeightsError:
        return "refused"
    N.deserialize(N.serialize(model))
    inputs = tensors_in(model.inputs)
    tensors = topological_order(tensors_in(model.outputs))
    if any(math.prod(n or 6 for n in x.shape) > MAX_RUN for x in (*inputs, *tensors)):
        return "imported"
    try:
        model(*(np.ones([n or 6 for n in x.shape], x.dtype) for x in inputs))
    except NNOpsError:  # such as an id out of range, or too few steps for a window
        return "imported"
    return "ran"


def fuzz(count: int, seed: int, folder: Path) -> Counter[str]:
    """How many mutants had each outcome. A failure is printed, with the seed that repeats it."""
    models, outcomes = originals(), Counter[str]()
    for own_seed in range(seed, seed + count):
        rng = random.Random(own_seed)
        path, config = rng.choice(models)
        if rng.random() < 0.85:
            source, weights = folder / "mutant.json", path
            source.write_text(json.dumps(mutated(config, rng)))
        else:
            source, weights = folder / f"mutant{path.suffix}", None
            content = bytearray(path.read_bytes())
            for _ in range(rng.randint(1, 8)):
                content[rng.randrange(len(content))] = rng.randrange(256)
            source.write_bytes(content)
        started = time.process_time()
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                result = outcome(source, weights)
        except Exception:
            result = "failed"
            traceback.print_exc(limit=-3)
        if time.process_time() - started > 10:
            result = "failed"
        if result == "failed":
            print(f"seed {own_seed}, a mutant of {path.name}, failed", file=sys.stderr)
        outcomes[result] += 1
    return outcomes


if __name__ == "__main__":
    nnops.configure(engine="exact")
    numbers = [int(argument) for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        found = fuzz(*numbers, *(1000, 0)[len(numbers) :], Path(scratch))
    print(dict(found))
    sys.exit(found["failed"] > 0)
