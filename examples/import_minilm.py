"""Import a published sentence encoder, see that its bits never change, and fine-tune a head on it.

The model is all-MiniLM-L6-v2 by the Sentence Transformers authors (Apache 2.0), in Xenova's ONNX
export. It is downloaded from Hugging Face (90 MB). Needs the `onnx` and `examples` extras.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nnops
from nnops import backend as K
from nnops import interop, kernels, training
from nnops import nnet as N

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MIN_ACCURACY = 0.8
# Written by a language model for this example. The last three of each topic are held out.
TOPICS = {
    "cooking": [
        "Simmer the onions in butter until they are soft.",
        "This dough needs an hour to rise.",
        "Add a pinch of salt to the soup.",
        "Bake the pie until its crust is golden.",
        "Whisk the eggs with sugar.",
        "Marinate the chicken overnight.",
        "How long should I boil rice?",
        "Chop the garlic finely and fry it.",
    ],
    "weather": [
        "Heavy rain is expected all through the weekend.",
        "A cold front will bring snow.",
        "It was sunny and dry.",
        "Strong winds are blowing in from the coast.",
        "Fog should clear by noon.",
        "Will there be a thunderstorm tonight?",
        "Temperatures drop below freezing tomorrow.",
        "The sky stays cloudy, with some drizzle.",
    ],
    "money": [
        "The central bank raised its interest rate.",
        "Shares fell after the earnings report.",
        "I opened a savings account.",
        "Inflation is eating into wages.",
        "The loan must be repaid in five years.",
        "Investors are buying government bonds.",
        "How much tax do I owe?",
        "The company's profit doubled.",
    ],
}

Tokens = list[np.ndarray]  # ids, attention mask and token types, each [sentences, tokens]


def tokenized(sentences: list[str]) -> Tokens:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    ids, _ = training.pad_sequences([np.array(encode(text).ids, np.int64) for text in sentences])
    return [ids, (ids > 0).astype(ids.dtype), np.zeros_like(ids)]


def one_by_one(run: Callable[[Tokens], np.ndarray], tokens: Tokens) -> np.ndarray:
    """Each sentence alone, and so without padding."""
    lengths = tokens[1].sum(axis=1)
    return np.concatenate([run([x[[i], :n] for x in tokens])[0] for i, n in enumerate(lengths)])


def elsewhere(file: Path, tokens: Tokens, threads: int, isa: str) -> np.ndarray:
    """The saved model's output, from `nnops run` in a process that stands for another machine."""
    with tempfile.TemporaryDirectory() as folder:
        *inputs, output = (Path(folder, f"{i}.npy") for i in range(len(tokens) + 1))
        for path, array in zip(inputs, tokens, strict=True):
            np.save(path, array)
        env = {**os.environ, "NNOPS": f"engine=exact,threads={threads}", "NNOPS_ISA": isa}
        command = [sys.executable, "-m", "nnops", "run", file, *inputs, "-o", output, "--quiet"]
        subprocess.run(command, env=env, check=True)
        return np.load(output)[tokens[1] > 0]


def onnx_runtime(path: str, threads: int, optimized: bool = True) -> Callable[[Tokens], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda tokens: session.run(None, dict(zip(names, tokens, strict=True)))[0]


def compare(encoder: N.Model, path: str, file: Path, tokens: Tokens) -> bool:
    """Print how many numbers change in each setting, and return whether none does in nnops."""
    theirs = onnx_runtime(path, threads=2)
    is_real = tokens[1] > 0
    own, reference = encoder(tokens)[is_real], theirs(tokens)[is_real]
    print(f"The largest difference from ONNX Runtime is {abs(own - reference).max():.1e}")
    isa = kernels.instruction_set()
    # ONNX Runtime has no switch for its instruction set, and nnops none for its optimisations.
    settings = {
        "one sentence at a time": (one_by_one(encoder, tokens), one_by_one(theirs, tokens)),
        "one thread, not two": (
            elsewhere(file, tokens, 1, isa),
            onnx_runtime(path, 1)(tokens)[is_real],
        ),
        "graph optimisations off": (None, onnx_runtime(path, 2, optimized=False)(tokens)[is_real]),
    }
    for other in {"avx512": ["avx2", "generic"], "avx2": ["generic"]}.get(isa, []):
        settings[f"{other} code, not {isa}"] = elsewhere(file, tokens, 2, other), None
    print(f"\n{f'Of {own.size:,} numbers, these change:':40}{'nnops':>8}{'ONNX Runtime':>14}")
    for label, results in settings.items():
        ours, its = (
            "-" if y is None else f"{np.sum(y.view('u4') != usual.view('u4')):,}"
            for y, usual in zip(results, (own, reference), strict=True)
        )
        print(f"  {label:38}{ours:>8}{its:>14}")
    return all(y is None or y.tobytes() == own.tobytes() for y, _ in settings.values())


def fine_tune(encoder: N.Model, tokens: Tokens) -> float:
    """Train a head on the frozen encoder, and return its accuracy on the held-out sentences."""
    encoder.trainable = False
    inputs = [K.placeholder((None, None), "int64") for _ in tokens]
    embedding = N.GlobalPool("mean")(encoder(inputs), step_mask=inputs[1] > 0)
    classifier = N.Model(inputs, N.Dense(len(TOPICS))(embedding))

    labels, places = np.divmod(np.arange(len(tokens[0])), len(TOPICS["money"]))
    seen, unseen = (tuple(x[rows] for x in tokens) for rows in (places < 5, places >= 5))
    optimizer = K.optimizers.Adam(lr=0.02)
    options = {"loss": "cross_entropy", "optimizer": optimizer, "seed": 0, "verbose": 0}
    training.fit(classifier, seen, labels[places < 5], epochs=15, **options)
    return float(np.mean(classifier(*unseen).argmax(axis=1) == labels[places >= 5]))


def main() -> int:
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/minilm.nnops"))
    file = parser.parse_args().output
    nnops.configure(engine="exact", threads=2)

    path, start = hf_hub_download(REPOSITORY, "onnx/model.onnx"), time.perf_counter()
    encoder = interop.import_model(path)
    count = sum(np.prod(weight.shape) for weight in encoder.parameters)
    print(f"Imported {count:,} parameters in {time.perf_counter() - start:.1f} s")
    N.serialize(encoder, file, override=True)

    tokens = tokenized([sentence for sentences in TOPICS.values() for sentence in sentences])
    is_same = compare(encoder, path, file, tokens)
    accuracy = fine_tune(encoder, tokens)
    print(f"\nA head trained on five sentences a topic gets {accuracy:.0%} of the others right")
    return int(not is_same or accuracy < MIN_ACCURACY)


if __name__ == "__main__":
    sys.exit(main())
