"""The command line. Importing it does not import JAX."""
