"""A schedule for each kind of anchor: which threads compute which of its elements, and in which tiles."""
