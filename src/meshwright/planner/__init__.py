"""Search for the mesh and the shardings, and apply them."""
