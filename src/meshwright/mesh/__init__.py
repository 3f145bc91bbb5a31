"""Meshes whose axes have types: making one, making it current, and casting between them."""
