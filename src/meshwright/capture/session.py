"""Run the user's program as far as its step, and analyse that."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from meshwright.capture.failures import as_error, is_ours, user_line
from meshwright.capture.loading import (
    Location,
    as_main,
    call_factory,
    locate,
    once_imported,
    run_script,
)
from meshwright.hardware.target import Target
from meshwright.model.errors import AbstractRead, Finished, MeshwrightError

if TYPE_CHECKING:
    from meshwright._jax.stages import Program
    from meshwright.capture.choice import Chooser

T = TypeVar("T")
_AVOID_READ = (
    "large arrays stay abstract here. Move this read after the first step; pass the array as an "
    "argument if a jitted function closes over it; or use file.py:name, a function that returns "
    "(fn, args)"
)


@dataclass(frozen=True, slots=True)
class Captured(Generic[T]):
    """`others` are the script's other jitted functions, as far as it ran."""

    result: T
    name: str
    others: tuple[str, ...]


def capture(
    program: str,
    analyse: "Callable[[Program], T]",
    *,
    target: Target | None = None,
    wanted: str | None = None,
    arguments: Sequence[str] = (),
) -> Captured[T]:
    """Call `analyse` on the step of a script, `file.py:name` or `package.module:name`.

    It is called from inside the script's own call, because the mesh context and a framework's
    bookkeeping exist only there. The script never resumes. What it prints goes to standard error.
    """
    location = locate(program)
    if location.factory and wanted:
        raise MeshwrightError(
            f"--fn chooses among a script's functions, but {program} already names one",
            "leave out --fn, or the part after the colon",
        )
    session = _Session(location, analyse, target, wanted)
    with session.hooks, as_main(location, arguments), redirect_stdout(sys.stderr):
        try:
            with once_imported("jax", session.install):
                session.run()
        except Finished as finished:
            session.outcome = session.outcome or finished.result
    if isinstance(session.outcome, BaseException):
        raise session.outcome
    return session.outcome


class _Session:
    def __init__(
        self, location: Location, analyse: Any, target: Target | None, wanted: str | None
    ) -> None:
        self.location, self.analyse, self.target, self.wanted = location, analyse, target, wanted
        self.hooks = ExitStack()
        self.chooser: Chooser | None = None
        self.outcome: Any = None

    def install(self) -> None:
        from meshwright._jax.deferred import deferring
        from meshwright._jax.interception import posing_as, watching
        from meshwright.capture.choice import Chooser

        self.hooks.enter_context(posing_as(self.target))
        self.hooks.enter_context(deferring())
        if not self.location.factory:
            self.chooser = Chooser(self.wanted, self.take)
            self.hooks.enter_context(watching(self.chooser))

    def take(self, program: "Program") -> NoReturn:
        # The outcome is kept here as well, in case the script catches everything.
        if self.outcome is None:
            names = self.chooser.names if self.chooser else ()
            others = tuple(name for name in names if name != program.name)
            self.outcome = Captured(None, program.name, others)
            try:
                self.outcome = Captured(self.analyse(program), program.name, others)
            except AbstractRead as read:
                self.outcome = MeshwrightError(str(read), _AVOID_READ, user_line(read))
            except Exception as error:
                self.outcome = _blamed(
                    error, f"`{program.name}`", "the same happens without meshwright"
                )
        raise Finished(self.outcome)

    def run(self) -> NoReturn:
        try:
            if self.location.factory:
                fn, args = call_factory(self.location)
                from meshwright._jax.stages import with_program

                with_program(fn, args, {}, self.take)
            run_script(self.location)
        except AbstractRead as read:
            if self.chooser:
                self.chooser.take_best()
            raise Finished(MeshwrightError(str(read), _AVOID_READ, user_line(read))) from None
        except SystemExit as stop:
            if stop.code not in (0, None):
                message = f"{self.location} exited ({stop.code}) before calling its step"
                fix = "give the script's own flags after --"
                raise Finished(MeshwrightError(message, fix, user_line(stop))) from None
        except Exception as error:
            raise Finished(_blamed(error, str(self.location), self.hint())) from None
        if self.chooser:
            self.chooser.take_best(even_initialisation=True)
        raise Finished(self.nothing_found())

    def hint(self) -> str:
        called = list(self.chooser.candidates) if self.chooser else []
        earlier = f", or stop at an earlier call with --fn ({', '.join(called)})" if called else ""
        return f"make the program run as far as its step{earlier}"

    def nothing_found(self) -> MeshwrightError:
        names = self.chooser.names if self.chooser else {}
        factory = "or use file.py:name, a function that returns (fn, args)"
        if self.wanted and self.wanted not in names:
            known = get_close_matches(self.wanted, names) or names
            return MeshwrightError(
                f"{self.location} has no jitted function `{self.wanted}`",
                f"choose from {', '.join(known)}" if known else f"jit it, {factory}",
            )
        which = (
            f"`{self.wanted}`, except perhaps inside another"
            if self.wanted
            else "a jitted function"
        )
        defined = f" (it defines {', '.join(names)})" if names and not self.wanted else ""
        return MeshwrightError(
            f"{self.location} ended without calling {which}{defined}",
            f"give it the flags that make it run a step, after --; {factory}",
        )


def _blamed(error: Exception, what: str, fix: str) -> Exception:
    if isinstance(error, MeshwrightError):
        error.source = error.source or user_line(error)
        return error
    return error if is_ours(error) else as_error(error, what, fix)
