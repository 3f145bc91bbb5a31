"""What the real compiler made of a function, and which of the user's lines is behind each part."""
