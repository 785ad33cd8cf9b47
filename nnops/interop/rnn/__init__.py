"""An RNN's weights in cuDNN's layout, and what the reader of each format is written with.

A reader's `find` lists a `Candidate` for each RNN in a source, and its `encode` is the way back.
"""

# ruff: noqa: F401

from nnops.interop.rnn.hints import Hints
from nnops.interop.rnn.layouts import layout
from nnops.interop.rnn.stack import Candidate, Cell, RNNStack, refuse_extra
