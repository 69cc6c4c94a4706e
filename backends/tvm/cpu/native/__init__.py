"""Loading and running object code. Nothing here imports TVM, so a plan from the cache needs no compiler."""
