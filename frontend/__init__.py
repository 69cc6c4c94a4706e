"""Making graphs: the array, `xp`, `nn`, tracing, and the importers."""

# The array's operators are functions of `xp`, which returns arrays. That cycle resolves when `xp` is imported first.
from rabbet.frontend import xp as xp
