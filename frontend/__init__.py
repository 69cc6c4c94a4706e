"""Making graphs: the array, `xp`, `nn`, tracing, and the importers."""
