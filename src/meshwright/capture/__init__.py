"""Getting a function and its arguments out of the user's own program."""
