"""Errors that end a trace."""

import re

from meshwright._jax.jaxprs import ShardingTypeError
from meshwright.checker.faults import Fault, gist
from meshwright.model.errors import MeshwrightError
from meshwright.model.source import Source
from meshwright.model.tracebacks import raised_at

_ABOUT_SHARDING = re.compile(
    r"(?i:shard|mesh|partition|varying|pcast|unreduced)|\b(in|out)_specs\b|\d@[\w(]|\{V:"
)


def is_about_sharding(error: Exception) -> bool:
    """JAX raises sharding errors under many classes, so their words have to be read."""
    if isinstance(error, ShardingTypeError):
        return True
    if isinstance(error, NameError | AttributeError | ImportError | OSError):
        return False
    message = error.message if isinstance(error, MeshwrightError) else str(error)
    return _ABOUT_SHARDING.search(message) is not None


def last_fault(error: Exception, fallback: Source | None) -> Fault:
    """The fault for a sharding error that no fix could be tried for."""
    source = raised_at(error) or fallback
    if isinstance(error, MeshwrightError):
        return Fault("sharding-error", source, error.message, advice=[error.fix], moves=None)
    code = "sharding-error"
    fix = (
        "give the operands the types that this asks for with jax.reshard(x, P(...)), or run it "
        "under jax.sharding.auto_axes(f, out_sharding=P(...))"
    )
    if type(error).__name__ == "DuplicateSpecError":
        code, fix = "repeated-axis", "name each mesh axis at most once in a spec"
    elif "Custom VJP" in str(error):
        code = "derivative-mismatch"
        fix = "in the bwd rule, give each gradient its argument's type with jax.reshard or lax.psum"
    elif re.search("divisible|evenly divide", str(error)):
        code, fix = "indivisible-axis", "pad the dimension, or take that axis out of the spec"
    return Fault(code, source, gist(error), advice=[fix], moves=None)


def cannot_trace(name: str, error: Exception) -> MeshwrightError:
    fix = "it must run under jax.jit with these arguments: mend it, or mark what is static"
    if is_about_sharding(error):
        fix = "mw.check, or `meshwright check`, lists every sharding error with its fix"
    message = f"cannot trace `{name}`: {type(error).__name__}: {gist(error)}"
    return MeshwrightError(message, fix, raised_at(error))
