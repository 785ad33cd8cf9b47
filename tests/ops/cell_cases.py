"""Conformance cases for the cell ops."""

CASES = []
