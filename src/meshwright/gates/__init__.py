"""Judging results: against a claim, a budget or an earlier result. Nothing here imports JAX."""
