"""Conformance cases for the merging ops."""

CASES = []
