"""Conformance cases for the scaling ops."""

CASES = []
