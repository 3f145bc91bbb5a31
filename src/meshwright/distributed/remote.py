"""Calling one function on every rank of a new local job, and bringing back the results."""

import functools
import inspect
import io
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.distributed import pickling, serving, startup
from meshwright.distributed.errors import DistributedError, headline, name_ranks
from meshwright.distributed.launcher.supervisor import launch
from meshwright.model.errors import MeshwrightError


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
            ["-m", serving.__name__, name],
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
        sys.modules.setdefault(serving.SCRIPT_ALIAS, sys.modules["__main__"])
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

        setattr(run, serving.RUNS_ON_RANKS, test)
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
