"""The tagger's quick mode."""

import re
import runpy
import sys

from support import ROOT, require_engine


def test_the_saved_tagger_finds_most_words(monkeypatch, capfd, tmp_path):
    require_engine("exact")
    monkeypatch.setattr(sys, "argv", ["tagger", "--quick", "--output", str(tmp_path / "tagger")])
    runpy.run_path(str(ROOT / "examples/tagger.py"), run_name="__main__")
    assert float(re.search(r"unseen phrases: (.*)", capfd.readouterr().out)[1]) > 0.8
