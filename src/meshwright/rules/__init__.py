"""One factor rule per primitive, by family, and what follows from a rule and some layouts."""

from meshwright.rules import (  # noqa: F401 - importing a family registers its rules
    contraction,
    control,
    elementwise,
    indexing,
    kernels,
    shapes,
)
