"""Starting JAX's devices together.

A rank's first array waits until every rank has started its devices. In `bcast(jnp.ones(3) if
is_master() else None)` the others would wait for rank 0, and rank 0 for them. So a rank that is
waiting starts its devices when another does, and no sooner: its program may have settings to make.
"""

import sys

from meshwright._jax.distributed import Store, backend_started
from meshwright.distributed.worker import Task, Worker

_NEWS = "devices"


class Devices:
    def __init__(self, store: Store, news_folder: str) -> None:
        self._store, self._key = store, f"{news_folder}/{_NEWS}"
        self._started = backend_started()
        self._worker = Worker()
        self._task: Task | None = None

    def starting_here(self) -> None:
        self._started = True

    def keep_up(self, news: dict[str, bytes], waiting: bool) -> BaseException | None:
        """Called now and then by the watchdog. Returns the error if they could not start."""
        if self._started and _NEWS not in news:
            self._store.put(self._key, b"")
        elif waiting and _NEWS in news and not self._started:
            self._started = True
            self._task = self._worker.submit(sys.modules["jax"].devices)
        return self._task.error if self._task else None

    def stop(self) -> None:
        self._worker.stop(0.5)
