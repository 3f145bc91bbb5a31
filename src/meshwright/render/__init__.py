"""Results as terminal text, notebook output and files."""
