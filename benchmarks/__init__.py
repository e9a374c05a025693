"""Measurements against other runtimes and references.

Run each from the repository root, as `python -m benchmarks.NAME`.
"""
