"""Benchmarks of rabbet against other engines. Run each with `python -m benchmarks.NAME`."""
