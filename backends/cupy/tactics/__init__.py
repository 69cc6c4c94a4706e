"""Which nodes become one kernel, and the tactics for each: its library calls, as specs. Nothing here needs a GPU."""
