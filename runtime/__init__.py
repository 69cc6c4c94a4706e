"""Running plans: models, contexts, import and copy, scheduling, caches, profiling, verifying and tuning runs."""
