"""Conformance cases for the attention ops and the CRF."""

from op_case import STEPS, TIME, Case

from nnops import nnet as N

WIDE = (4, 5, 4)

CASES = [
    Case("MultiHeadAttention", lambda: N.MultiHeadAttention(2), WIDE, TIME),
    Case(
        "MultiHeadAttention causal",
        lambda: N.MultiHeadAttention(2, 2, causal=True, dropout=0.2, b_init=None),
        *(STEPS, TIME),
        random=True,
    ),
    Case("Attention", N.Attention, STEPS, TIME),
    Case("Attention additive", lambda: N.Attention("additive", 2), STEPS, TIME),
    Case("TransformerBlock", lambda: N.TransformerBlock(2, 5, causal=True), WIDE, TIME),
    Case("PositionalEncoding", N.PositionalEncoding, STEPS, TIME),
    Case("PositionalEncoding learned", lambda: N.PositionalEncoding(40), STEPS, TIME),
    Case("CRF", lambda: N.CRF(3), STEPS, TIME),
]
