"""From what an assertion is given, a result or a function with arguments, to the result."""

import inspect
from collections.abc import Callable
from typing import Any

import meshwright
from meshwright.checker.results import CheckResult
from meshwright.explainer.report import Report
from meshwright.gates.results import costs_of, is_result
from meshwright.hardware.target import Target
from meshwright.model.errors import MeshwrightError


def any_result(subject: Any, args: tuple[Any, ...], target: str | Target | None) -> Any:
    return _result(subject, args, "explain", {"target": target}, is_result)


def priced(subject: Any, args: tuple[Any, ...], target: str | Target | None) -> Any:
    """A report, an estimate or a plan."""
    return _result(subject, args, "explain", {"target": target}, costs_of)


def report(subject: Any, args: tuple[Any, ...], target: str | Target | None) -> Report:
    return _result(subject, args, "explain", {"target": target}, lambda r: isinstance(r, Report))


def checked(subject: Any, args: tuple[Any, ...], as_explicit: bool) -> CheckResult:
    options = {"as_explicit": as_explicit}
    return _result(subject, args, "check", options, lambda r: isinstance(r, CheckResult))


def _result(
    subject: Any,
    args: tuple[Any, ...],
    analysis: str,
    options: dict[str, Any],
    serves: Callable[[Any], object],
) -> Any:
    forms = f"pass a function and its arguments, or the result of mw.{analysis}(fn)(*args)"
    if is_result(subject):
        if not serves(subject):
            raise MeshwrightError(
                f"a result of type {type(subject).__name__} cannot show this", forms
            )
        if extra := ["arguments"] * bool(args) + [name for name in options if options[name]]:
            raise MeshwrightError(
                f"this result is already made, so {extra[0]} would have no effect",
                f"give the function in its place, or the {extra[0]} to mw.{analysis}; the "
                "assertion's own options go by keyword",
            )
        return subject
    if not callable(subject):
        raise MeshwrightError(
            f"expected a function or a result, not {type(subject).__name__}", forms
        )
    if getattr(subject, "__module__", None) in (
        "meshwright.explainer.api",
        "meshwright.checker.checking",
    ):
        raise MeshwrightError("this is an analysis that was never called", forms)
    if not args and _needs_arguments(subject):
        raise MeshwrightError(
            "the function was given without its arguments",
            "put them after it, as in assert_in_place(step, params, batch)",
        )
    return getattr(meshwright, analysis)(subject, **options)(*args)


def _needs_arguments(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    except ValueError:  # it has no signature, so tracing must tell
        return False
    return False
