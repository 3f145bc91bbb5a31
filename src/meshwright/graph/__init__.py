"""A traced program as one flat graph, with trip counts, ties and source lines."""
