"""Conformance cases for the streaming ops."""

CASES = []
