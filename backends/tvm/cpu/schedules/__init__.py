"""A schedule for each kind of anchor: which loops compute it, in which vectors and tiles, and on how many threads."""
