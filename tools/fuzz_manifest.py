"""Mutate manifests, make their checksums valid again, and load them.

python tools/fuzz_manifest.py --seconds 300 --seed 1

A mutant may load, or raise `ArchiveError`. Anything else is a finding, as is a load that is slow,
runs out of memory or makes up values. What loads must also save, and the `inspect`, `verify` and
`diff` commands must survive every mutant. The seeds are the golden files, and one file of loops
and branches, whose witness makes `verify` run them.
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from nnops import ArchiveError, cli
from nnops import backend as K
from nnops import nnet as N
from nnops.archive import manifest as manifests
from nnops.graph import PRIMITIVES
from nnops.module.registry import BUILT_IN

GOLDEN = Path(__file__).resolve().parent.parent / "tests" / "data" / "golden"
SLOW_SECONDS = 1.0
MEMORY_CAP = 2**31

NUMBERS = [0, 1, -1, 2, 3, 1024, 10**6, 2**31, 2**40, 2**63, -(2**63), 10**30, 0.5, -0.0, 1e308]
WORDS = ["", "os.system", "__class__", "_record", "_apply", "../../x", "\x1b[2J", "\0", "\ud800"]
WORDS += ["variable", "op", "traced", "optimizer", "pickle", "float64", "bool", "structure_only"]
NAMES = [*BUILT_IN, *PRIMITIVES]
ODDITIES = [None, True, False, [], {}, [[]], [None], {"$tuple": []}, {"$dict": []}, {"$ref": 0}]
ODDITIES += [{"$float": "nan"}, {"$int": "f" * 40}, {"$function": "relu"}, {"$omitted": "x"}]
ODDITIES += [{"$set": [1]}, {"$bytes": "AA=="}, {"$strings": [[1], ["a"]]}, {"$unknown": 1}]


class Looping(N.NNOps):
    """Each kind of loop and branch, within each other, around calls, draws and updates."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.norm, self.drop = N.GRUCell(2), N.BatchNorm(), N.Dropout(0.5)

    def _apply(self, X: K.Tensor) -> K.Tensor:
        def step(h: K.Tensor, x: K.Tensor) -> tuple[K.Tensor, K.Tensor]:
            h = K.while_loop(lambda h: K.sum(h) < 9, lambda h: self.cell(x, h)[1], h, max_steps=3)
            return h, K.cond(K.sum(x) > 0, lambda: self.norm(h), lambda: self.drop(x + X[:, 0]))

        return K.scan(step, X[:, 0], X, step_mask=X[..., 0] > -1)[1]


def looping_file() -> bytes:
    return N.serialize(Looping(), witness=np.linspace(-2, 2, 12).reshape(2, 3, 2))


def split(data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """A file's manifest and tensors, as the safetensors package sees them."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return json.loads(header["__metadata__"]["nnops"]), safetensors.numpy.load(data)


def forge(manifest: dict[str, Any], tensors: dict[str, Any]) -> bytes:
    """A file with a valid manifest checksum, whatever the manifest says."""
    return safetensors.numpy.save(tensors, {"nnops": manifests.dumps(manifest).decode()})


def _slots(data: Any) -> Iterator[tuple[Any, Any]]:
    """Every list or dict, with each of its indices or keys."""
    if isinstance(data, list | dict):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from _slots(data[key])


def _copy(value: Any) -> Any:
    return json.loads(json.dumps(value))


def mutate(manifest: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """A copy with a few changes. Most keep a value's type, so as to get past the first checks."""
    mutant = _copy(manifest)
    slots = list(_slots(mutant))
    # Variables far outnumber the rest, so half of the mutants leave them alone.
    others = [entry for entry in mutant["objects"] if entry["kind"] != "variable"]
    targets = list(_slots(others)) if others and rng.random() < 0.5 else slots
    for holder, key in rng.choices(targets, k=rng.choice([1, 1, 1, 2, 4])):
        if key not in (holder if isinstance(holder, dict) else range(len(holder))):
            continue
        old, dice = holder[key], rng.random()
        if dice < 0.1:
            del holder[key]
        elif dice < 0.15 and isinstance(holder, list):
            holder.insert(key, _copy(old))
        elif dice < 0.35:
            alike = [
                held[k] for held, k in slots if k == key and isinstance(held, dict) and k in held
            ]
            holder[key] = _copy(rng.choice(alike or [old, [old], [old, old]]))
        elif dice < 0.45:
            holder[key] = {"$object": rng.randrange(len(manifest["objects"]) + 1)}
        elif dice < 0.8 and type(old) in (int, float):
            holder[key] = rng.choice([*NUMBERS, old + 1, old - 1, rng.randrange(40)])
        elif dice < 0.8 and isinstance(old, str):
            holder[key] = rng.choice(rng.choice([WORDS, NAMES]))
        elif dice < 0.8 and isinstance(old, bool):
            holder[key] = not old
        else:
            holder[key] = _copy(rng.choice(rng.choice([NUMBERS, WORDS, ODDITIES])))
    return mutant


def rewire(manifest: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """A copy in which some steps read other earlier values, across the bounds of loops too."""
    mutant = _copy(manifest)
    reads = [held[key] for held, key in _slots(mutant) if key == "inputs" and "apply" in held]
    # The steps that end loops have the most inputs.
    for inputs in rng.choices(reads, [len(each) ** 2 for each in reads], k=rng.choice([1, 1, 2])):
        inputs[rng.randrange(len(inputs))] = max(0, max(inputs) - int(rng.expovariate(0.2)))
    return mutant


def attempt(data: bytes) -> bool:
    """Whether `data` loads. Raises if it does anything other than load or be refused."""
    before = K.get_rng().get_state()[1:3]
    try:
        loaded = N.deserialize(data)
    except ArchiveError as error:
        assert "not enough memory" not in str(error), "it tried to allocate"
        return False
    after = K.get_rng().get_state()[1:3]
    assert before[1] == after[1] and (before[0] == after[0]).all(), "loading drew random values"
    with contextlib.suppress(ArchiveError):
        N.serialize(loaded, save_variables=False)
    return True


def attempt_commands(data: bytes, original: Path, scratch: Path) -> None:
    """Raises if a command crashes, or prints a control character."""
    scratch.write_bytes(data)
    inspect = ["inspect", scratch]
    options = [["--variables"], ["--json"], ["--diagram", "dot"]]
    for command in [
        *(inspect + o for o in options),
        ["verify", scratch],
        ["diff", original, scratch],
    ]:
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            cli.main(list(map(str, command)))
        assert printed.getvalue().replace("\n", "").isprintable(), f"{command[0]} printed a control"


def _cap_memory() -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("."), help="the folder for findings")
    parser.add_argument("--loops", type=float, default=0.2, help="their share of the mutants")
    arguments = parser.parse_args()
    _cap_memory()
    rng, outcomes, findings = random.Random(arguments.seed), Counter[str](), set()
    with tempfile.TemporaryDirectory() as folder:
        golden, loops = sorted(GOLDEN.glob("*.nnops")), Path(folder, "loops.nnops")
        loops.write_bytes(looping_file())
        seeds = {path: split(path.read_bytes()) for path in (*golden, loops)}
        while (start := time.process_time()) < arguments.seconds:
            path = loops if rng.random() < arguments.loops else rng.choice(golden)
            manifest, tensors = seeds[path]
            change = rewire if path == loops and rng.random() < 0.5 else mutate
            data = forge(change(manifest, rng), tensors)
            try:
                loads = attempt(data)
                assert time.process_time() - start < SLOW_SECONDS, "it was slow"
                if (loads and path == loops) or rng.random() < (0.25 if loads else 0.05):
                    attempt_commands(data, path, Path(folder, "mutant.nnops"))
                outcomes["loaded" if loads else "refused"] += 1
            except Exception as error:
                outcomes["failed"] += 1
                frame = traceback.extract_tb(error.__traceback__)[-1]
                if (place := (frame.filename, frame.lineno, type(error))) not in findings:
                    findings.add(place)
                    kept = arguments.keep / f"finding-{arguments.seed}-{len(findings)}.nnops"
                    kept.write_bytes(data)
                    print(f"{kept}, from {path.name}:\n{traceback.format_exc(-4)}", flush=True)
    print(", ".join(f"{outcomes[key]:,} {key}" for key in ("refused", "loaded", "failed")))
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
