"""Usage: faulty.py FAULT CULPRIT [CALL]. One rank goes wrong while the others make a call."""

import os
import signal
import sys
import time

import jax
import numpy as np

from meshwright import distributed

fault, culprit, call = sys.argv[1], int(sys.argv[2]), [*sys.argv, "sum"][3]
if "RANK" in os.environ:
    place = os.environ["ADDRESS"], int(os.environ["SIZE"]), int(os.environ["RANK"])
    distributed.initialize(*place)
with distributed.timeout(100):
    if call in ("jit", "large"):
        everywhere = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
        ones = jax.make_array_from_process_local_data(everywhere, np.ones(1, np.float32))
        distributed.device_get_tree(ones.sum())
    distributed.barrier("warm")
    distributed.barrier("warm")
print("pid", os.getpid(), flush=True)
values = np.ones(2**18 if call == "large" else 3)

if distributed.rank == culprit:
    print("fault at", time.time(), flush=True)
    if fault == "raise":
        raise ValueError("the batch is empty")
    if fault == "raise-then-shutdown":
        try:
            raise ValueError("the batch is empty")
        finally:
            jax.distributed.shutdown()
    if fault.startswith("exit"):
        sys.exit(int(fault[-1]))
    if fault == "vanish":
        os._exit(0)
    if fault.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[fault])
    if fault == "sleep":
        time.sleep(100)
    if fault == "other-call":
        distributed.allgather(values)
    if fault == "other-shape":
        values = np.ones(4)

if call == "barrier":
    distributed.barrier("warm")
elif call == "jit":
    float(ones.sum())
elif call == "busy":
    time.sleep(99)
else:
    distributed.mpi_sum_jax({"w": values})
print("got a result", flush=True)
