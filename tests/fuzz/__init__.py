"""Random graphs, run on every backend against their plain meaning. `python -m tests.fuzz` runs many."""
