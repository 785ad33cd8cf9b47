"""Conformance cases for the attention ops."""

CASES = []
