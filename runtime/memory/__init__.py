"""Memory: the caller's arrays, and the arenas and streams that a context owns."""
