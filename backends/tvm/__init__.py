"""The backends that compile fused sketches with TVM. Importing this package does not import TVM: `stack` does."""
