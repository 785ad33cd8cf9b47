import re
import subprocess
import sys

import numpy as np
from support import ROOT, require_engine

from nnops import nnet as N


def test_the_saved_translator_searches_without_its_code(tmp_path, monkeypatch):
    require_engine("exact")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples" / "translate.py", "--quick"]
    printed = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert float(re.search(r"([\d.]+)% of unseen", printed)[1]) > 85
    three, hundred, forty, two = 3, 28, 22, 2
    found = N.deserialize(tmp_path / "translator.nnops")(np.array([[three, hundred, forty, two]]))
    assert found[0, :4].tolist() == [3, 4, 2, 10]
