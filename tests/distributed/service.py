"""A real coordination service inside the test's process."""

from concurrent.futures import ThreadPoolExecutor

from jax._src.lib import _jax

from meshwright._jax.distributed import Store
from tests.distributed.jobs import free_address


def on_threads(size, function):
    """The results of `function(store, rank)`, run on a thread for each rank."""
    address = free_address()
    service = _jax.get_distributed_runtime_service(address, size)

    def as_rank(rank):
        client = _jax.get_distributed_runtime_client(address, rank, init_timeout=60)
        client.connect()
        try:
            return function(Store(client), rank)
        finally:
            client.shutdown()

    try:
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(as_rank, range(size)))
    finally:
        service.shutdown()
