"""One module per subcommand, named after it.

The first line of a module's docstring is its help. It defines `configure(parser)`, and
`run(options)`, which returns the exit status. Heavy imports belong inside `run`.
"""
