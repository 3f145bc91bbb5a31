"""Explaining a program from what XLA wrote down, with no source and no trace."""
