"""A thread for calls that may never return, so that the caller can stop waiting for them."""

import queue
import threading
from collections.abc import Callable
from typing import Any


class Task:
    __slots__ = ("_function", "_running", "error", "result")

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._running = threading.Lock()
        self._running.acquire()
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.result = self._function()
        except BaseException as error:
            self.error = error
        self._running.release()

    def finished_within(self, seconds: float) -> bool:
        """Sees Ctrl-C. True at most once."""
        return self._running.acquire(timeout=seconds)


class Worker:
    """Runs tasks in order, outside the caller's trace, mesh and other JAX contexts.

    `concurrent.futures` will not do: Python joins its threads at exit, and stops them before the
    exit handlers, where JAX shuts down.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="meshwright worker", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> Task:
        task = Task(function)
        self._tasks.put(task)
        return task

    def stop(self, seconds: float) -> None:
        self._tasks.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        while (task := self._tasks.get()) is not None:
            task.run()
            del task  # it may hold a large array
