"""Chips as data, and the machines that are built from them."""
