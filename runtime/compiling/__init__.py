"""Making plans: the settings, the compiler that drives lowering and the backends, and the caches."""
