"""A result as one self-contained page.

`report`, `check`, `estimate` and `plan` each turn their result into a `content.Page`, and
`document` writes that out. Only the templates hold markup.
"""
