"""XLA's protos as typed Python. Nothing here imports JAX."""
