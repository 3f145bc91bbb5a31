"""Calling one function on every rank of a new local job, and bringing back the results."""

import functools
import importlib.util
import inspect
import io
import pickle
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.distributed import pickling, startup
from meshwright.distributed.errors import DistributedError, headline, name_ranks
from meshwright.distributed.launcher.supervisor import launch
from meshwright.model.errors import MeshwrightError

_SCRIPT_ALIAS = "__meshwright_main__"
_RUNS_ON_RANKS = "_meshwright_runs_on_ranks"


def run_on_processes(
    function: Callable[..., Any],
    processes: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    devices_per_process: int | None = None,
    timeout: float = 60,
    time_limit: float = 600,
) -> tuple[Any, ...]:
    """Call `function(*args, **kwargs)` on real processes, and return their results by rank.

    ```python
    def total():
        return distributed.mpi_sum_jax(distributed.rank)[0]

    def test_total():
        assert testing.run_on_processes(total, 3) == (3, 3, 3)
    ```

    Each process imports the function's file afresh, so the function must be defined at the top
    level of it or of a class. Arguments and results are pickled. `timeout` bounds each call
    between ranks, and `time_limit` the whole job. If a rank fails, this raises DistributedError
    with the ranks' output.
    """
    __tracebackhide__ = True
    if startup.seat() is not None:
        raise MeshwrightError(
            "a rank cannot start a job of its own",
            'at the top level of a script, put the call under `if __name__ == "__main__":`',
        )
    request = (*_locate(function), sys.path, _pickle_arguments(function, args, kwargs or {}))
    output = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="meshwright-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps(request))
        failure = launch(
            ["-m", __name__, name],
            processes,
            stdout=output,
            stderr=output,
            devices_per_process=devices_per_process,
            timeout=timeout,
            time_limit=time_limit,
        )
        text = output.getvalue().decode(errors="replace")
        if failure is not None:
            raise DistributedError(f"{failure}\n\n{text}".strip())
        sys.stdout.write(text)
        files = [folder / f"result-{rank}" for rank in range(processes)]
        if silent := [rank for rank, file in enumerate(files) if not file.exists()]:
            raise DistributedError(f"{name_ranks(silent)} exited without a result")
        sys.modules.setdefault(_SCRIPT_ALIAS, sys.modules["__main__"])
        outcomes = [pickle.loads(file.read_bytes()) for file in files]
    for skipped, outcome in outcomes:
        if skipped:
            sys.modules["pytest"].skip(outcome)
    return tuple(outcome for _, outcome in outcomes)


def on_processes(
    processes: int,
    *,
    devices_per_process: int | None = None,
    timeout: float = 60,
    time_limit: float = 600,
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Make a pytest test run on real processes. It passes if it passes on all of them.

    ```python
    @testing.on_processes(2, devices_per_process=2)
    def test_sees_all_devices(tmp_path):
        assert jax.device_count() == 4
    ```

    Fixtures and parameters are made once, in pytest's process, and pickled: so all ranks share one
    `tmp_path`. The options are those of `run_on_processes`.
    """
    if callable(processes):
        raise MeshwrightError("on_processes needs a number", "write @on_processes(2)")

    def decorate(test: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            run_on_processes(
                test,
                processes,
                args,
                kwargs,
                devices_per_process=devices_per_process,
                timeout=timeout,
                time_limit=time_limit,
            )

        setattr(run, _RUNS_ON_RANKS, test)
        return run

    return decorate


def _locate(function: Callable[..., Any]) -> tuple[str, str, str]:
    """The module, file and name by which another process finds `function`."""
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    if not inspect.isfunction(function) or "<" in function.__qualname__ or file is None:
        raise MeshwrightError(
            f"other processes cannot import {getattr(function, '__qualname__', function)}",
            "define it with `def` at the top level of a file, and pass what it needs as arguments",
        )
    return function.__module__, file, function.__qualname__


def _pickle_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bytes:
    try:
        return pickling.dumps(function.__name__, (tuple(args), dict(kwargs)))
    except MeshwrightError as error:
        raise MeshwrightError(
            f"the arguments of {function.__name__} cannot be sent to other processes: "
            f"{headline(error.__cause__ or error)}",
            "use fixtures that are plain data, such as tmp_path, and make the rest in the function",
        ) from None


def _serve(folder: Path) -> None:
    name, file, qualified_name, sys.path[:], arguments = pickle.loads(
        (folder / "request").read_bytes()
    )
    function: Any = _load(name, file)
    for part in qualified_name.split("."):
        function = getattr(function, part)
    function = getattr(function, _RUNS_ON_RANKS, function)
    startup.initialize()
    args, kwargs = pickle.loads(arguments)
    skipped = getattr(getattr(sys.modules.get("pytest"), "skip", None), "Exception", ())
    try:
        outcome = False, function(*args, **kwargs)
    except skipped as skip:
        outcome = True, str(skip)
    except AssertionError as error:
        _note_values(error)
        raise
    result = pickling.dumps(function.__name__, outcome)
    (folder / f"result-{startup.identity()[0]}").write_bytes(result)


def _load(name: str, file: str) -> Any:
    """By its file, since pytest gives test modules names that cannot be imported."""
    if name in sys.modules and name != "__main__":
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(
        _SCRIPT_ALIAS if name == "__main__" else name, file
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _note_values(error: AssertionError) -> None:
    """pytest does not rewrite the ranks' asserts, so show the variables of the failing line."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    if line.startswith("assert"):
        for name in dict.fromkeys(re.findall(r"(?<![.\w])\w+", line)):
            if name in frame.f_locals:
                error.add_note(f"  {name} = {repr(frame.f_locals[name])[:500]}")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
