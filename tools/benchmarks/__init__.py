"""The suites of tools/benchmark.py.

A suite is a module with `run(options: harness.Options) -> Iterator[harness.Table]`. It is imported
only if it is chosen, so the others need none of its frameworks.
"""
