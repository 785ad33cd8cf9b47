"""Write `tests/data/keras2`: the tests' models as Keras 2 saves and computes them.

It needs the `tf-keras` package, which the tests do not.

    python tools/make_keras2_models.py
"""

import sys
from pathlib import Path

import numpy as np
import tf_keras

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "interop"))

import keras_models  # noqa: E402

# Keras 2 cannot load its own `.h5` of a layer that two models share. JSON with weights it can.
APART = ("nested",)
ZIPPED = ("sequential", "attention")


def main() -> None:
    folder, arrays = ROOT / "tests" / "data" / "keras2", {}
    folder.mkdir(exist_ok=True)
    for name in keras_models.MODELS:
        tf_keras.backend.clear_session()
        model, inputs = keras_models.build(name, tf_keras)
        outputs = keras_models.outputs_of(model, inputs)
        arrays |= {f"{name}/in{i}": x for i, x in enumerate(inputs)}
        arrays |= {f"{name}/out{i}": y for i, y in enumerate(outputs)}
        if name in APART:
            (folder / f"{name}.json").write_text(model.to_json())
            model.save_weights(folder / f"{name}_weights.h5")
        else:
            model.save(folder / f"{name}.{'keras' if name in ZIPPED else 'h5'}")
    np.savez_compressed(folder / "values.npz", **arrays)


if __name__ == "__main__":
    main()
