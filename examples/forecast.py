"""Forecast the sea's temperature for six months, from the two years before.

The data is NOAA's monthly mean for the El Nino region 1+2, 1950 to 2010, as statsmodels ships it.
The last ten years are the test set. The saved model takes and gives degrees Celsius.
"""

import argparse
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training

PAST, HORIZON, TEST = 24, 6, 120  # months
SERVE = "import sys; from nnops import nnet as N; print(N.deserialize(sys.argv[1])({}).round(2))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out"), help="a folder")
    parser.add_argument("--quick", action="store_true", help="at most 12 epochs")
    options = parser.parse_args()
    epochs = 12 if options.quick else 60
    nnops.configure(engine="exact")  # the same model on any machine

    table = pd.read_csv(files("statsmodels") / "datasets/elnino/elnino.csv", index_col="YEAR")
    months = table.stack().to_frame("sea")
    x, y = training.windows(months[:-TEST], PAST, HORIZON, targets="sea")
    x_test, y_test = training.windows(months[-TEST - PAST :], PAST, HORIZON, targets="sea")

    scale = N.Normalize().adapt(months[:-TEST])
    model = N.Sequence([scale, N.GRU(32, return_sequences=False), N.Dense(HORIZON), scale.T])
    adam = K.optimizers.Adam(K.schedules.warmup_cosine(0.02, 30, epochs * len(x) // 32))
    training.fit(model, x, y, loss="mae", optimizer=adam, epochs=epochs, valid=0.15, patience=10)

    forecasts = {
        "model": training.predict(model, x_test),
        "last month": x_test[:, -1].repeat(HORIZON, 1),
        "a year before": x_test[:, -12 : HORIZON - 12, 0],
    }
    for name, forecast in forecasts.items():
        print(f"Test error of {name}: {np.abs(forecast - y_test).mean():.3f} degrees")

    path = N.serialize(model, options.output / "forecast.nnops", override=True)
    shown = pd.DataFrame({"measured": y_test[:, -1], "forecast": forecasts["model"][:, -1]})
    axes = shown.plot(title="Six months ahead", xlabel="month of the test set", ylabel="°C")
    axes.figure.savefig(options.output / "forecast.png")

    print("The first half of 2011, from another process:", flush=True)
    latest = [months[-PAST:].to_numpy().tolist()]
    subprocess.run([sys.executable, "-c", SERVE.format(latest), path], check=True)


if __name__ == "__main__":
    main()
