"""Sharding type errors with their fixes, and the price of a layout. Nothing here compiles."""
