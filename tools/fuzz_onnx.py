"""Mutate the tests' ONNX models, and import them.

python tools/fuzz_onnx.py --count 5000 --seed 1 --compare

A mutant may import, or raise `IncompatibleWeightsError`. Anything else is a finding, as is running
out of memory. What imports must save, and must run or raise one of nnops's own errors. With
--compare, the import must be quick, and the outputs must be ONNX Runtime's wherever both run it.
"""

import argparse
import random
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from nnops import interop
from nnops import nnet as N
from nnops.cli import samples
from nnops.errors import IncompatibleWeightsError, NNOpsError
from nnops.graph.traversal import leaves
from nnops.interop.onnx.importer.table import OPERATORS

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"
SEEDS = [*sorted(DATA.glob("onnx_models/*.onnx")), *sorted(DATA.glob("foreign/onnx_*/*.onnx"))]
SLOW_SECONDS = 2.0
MEMORY_CAP = 2**33

INTEGERS = [0, 1, -1, 2, -2, 3, 4, 7, 1000, 10**6, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e30, float("inf"), float("nan")]
WORDS = [b"", b"SAME_LOWER", b"SAME_UPPER", b"VALID", b"reverse", b"reflect", b"\xff", b"../x"]


@dataclass
class Results:
    outcomes: Counter[str] = field(default_factory=Counter)
    findings: list[str] = field(default_factory=list)


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for item in node.attribute:
            yield from graphs(item.g) if item.HasField("g") else ()


def change_attribute(model: onnx.ModelProto, graph: onnx.GraphProto, rng: random.Random) -> None:
    """Set one that the operator has, whether or not the node gives it."""
    node = rng.choice(graph.node)
    schema = rng.choice(list(onnx.defs.get_schema(node.op_type).attributes.values()))
    kept = [item for item in node.attribute if item.name != schema.name]
    pool = INTEGERS[: rng.choice([7, len(INTEGERS)])]
    value = {
        "INT": rng.choice(pool),
        "INTS": rng.choices(pool, k=rng.choice([1, 2, 2, 3, 4])),
        "FLOAT": rng.choice(FLOATS),
    }.get(schema.type.name, rng.choice(WORDS))
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute(schema.name, value)])


def change_operator(model: onnx.ModelProto, graph: onnx.GraphProto, rng: random.Random) -> None:
    node = rng.choice(graph.node)
    node.op_type = rng.choice(sorted(OPERATORS))
    if rng.random() < 0.7:
        node.ClearField("attribute")


def change_input(model: onnx.ModelProto, graph: onnx.GraphProto, rng: random.Random) -> None:
    names = ["", *(name for node in graph.node for name in (*node.input, *node.output))]
    inputs = rng.choice(graph.node).input
    inputs[rng.randrange(len(inputs))] = rng.choice(names)


def change_tensor(model: onnx.ModelProto, graph: onnx.GraphProto, rng: random.Random) -> None:
    held = (item.t for node in graph.node for item in node.attribute if item.HasField("t"))
    tensor, choice = rng.choice([*graph.initializer, *held]), rng.random()
    if choice < 0.6:
        array = onnx.numpy_helper.to_array(tensor).copy()
        with np.errstate(all="ignore"):
            array.flat[rng.randrange(array.size)] = np.array(rng.choice(INTEGERS)).astype(
                array.dtype
            )
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    elif choice < 0.8:
        tensor.dims.insert(0, rng.choice(INTEGERS))
    elif choice < 0.9:
        tensor.data_type = rng.randrange(30)
    else:
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=rng.choice(["", ".", "../x", "mutant.onnx"]))
        tensor.external_data.add(key="offset", value=str(rng.choice(INTEGERS)))


def change_port(model: onnx.ModelProto, graph: onnx.GraphProto, rng: random.Random) -> None:
    declared = rng.choice(graph.input).type.tensor_type
    if rng.random() < 0.2:
        declared.elem_type = rng.randrange(13)
    else:
        rng.choice(declared.shape.dim).dim_value = rng.choice(INTEGERS)


def change_opset(model: onnx.ModelProto, graph: onnx.GraphProto, rng: random.Random) -> None:
    model.opset_import[0].version = rng.choice([*range(32), *INTEGERS])


CHANGES = [change_attribute, change_operator, change_input, change_tensor] * 3
CHANGES += [change_port, change_opset]


def mutant(seed: bytes, rng: random.Random) -> bytes:
    if rng.random() < 0.1:
        data = bytearray(seed)
        data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])
    model, left = onnx.load_from_string(seed), rng.choice([1, 1, 2, 3])
    while left:
        try:
            rng.choice(CHANGES)(model, rng.choice(list(graphs(model.graph))), rng)
        except (IndexError, ValueError, TypeError, KeyError, onnx.checker.ValidationError):
            continue  # What it picked has nothing of that kind to change.
        left -= 1
    return model.SerializeToString()


def examine(path: Path, compare: bool) -> str:
    start = time.process_time()
    try:
        model = interop.import_model(path)
    except IncompatibleWeightsError as error:
        if isinstance(error.__cause__, MemoryError):
            raise
        model = None
    if (seconds := time.process_time() - start) > SLOW_SECONDS and compare:
        raise TimeoutError(f"the import took {seconds:.1f} s")
    if model is None:
        return "refused"
    N.serialize(model, path.with_suffix(".nnops"), override=True)
    try:
        sample = samples.made_up(model)
    except NNOpsError:
        return "imported, but runs on no input"
    return compared(path, model, sample) if compare else "runs"


def compared(path: Path, model: N.Model, sample: list[np.ndarray]) -> str:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnx.checker.check_model(path)  # ONNX Runtime may crash on an invalid model.
        feeds = {x.name: array for x, array in zip(leaves(model.inputs), sample, strict=True)}
        expected = onnxruntime.InferenceSession(path, options).run(None, feeds)
    except Exception:
        return "runs, but not in ONNX Runtime"
    for found, wanted in zip(leaves(model(*sample)), expected, strict=True):
        if (
            np.isfinite(found).all()
            and (scale := np.abs(wanted.astype(float)).max(initial=1)) < 1e3
        ):
            np.testing.assert_allclose(found, wanted, atol=1e-3 * scale, strict=True)
    return "agrees"


def fuzz(seed: int, count: int, compare: bool = False, keep: Path | None = None) -> Results:
    results, seeds = Results(), [path.read_bytes() for path in SEEDS]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mutant.onnx"
        for number in range(count):
            rng = random.Random(f"{seed} {number}")
            path.write_bytes(data := mutant(rng.choice(seeds), rng))
            try:
                results.outcomes[examine(path, compare)] += 1
            except Exception:
                results.findings.append(f"mutant {number}: {traceback.format_exc(limit=-3)}")
                if keep:
                    (keep / f"{seed}-{number}.onnx").write_bytes(data)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare", action="store_true", help="also with ONNX Runtime, and time")
    parser.add_argument("--keep", type=Path, help="a folder for the mutants that are findings")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    results = fuzz(**vars(arguments))
    print(*results.findings, dict(results.outcomes), f"{len(results.findings)} findings", sep="\n")
    return bool(results.findings)


if __name__ == "__main__":
    sys.exit(main())
