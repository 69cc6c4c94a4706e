"""Tuning: timing other ways to build and place a model's kernels, and the records that later compiles follow."""
