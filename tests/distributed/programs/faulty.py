"""Usage: faulty.py FAULT CULPRIT [CALL [TIMEOUT]]. One rank goes wrong, and the others call."""

import ctypes
import os
import signal
import sys
import threading
import time

import jax
import numpy as np

from meshwright import distributed

fault, culprit, call = sys.argv[1], int(sys.argv[2]), [*sys.argv, "sum"][3]
if "RANK" in os.environ:
    place = os.environ["ADDRESS"], int(os.environ["SIZE"]), int(os.environ["RANK"])
    distributed.initialize(*place)
with distributed.timeout(100):
    if call == "jit":
        everywhere = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
        ones = jax.make_array_from_process_local_data(everywhere, np.ones(1, np.float32))
        distributed.device_get_tree(ones.sum())
    distributed.barrier("warm")
    distributed.barrier("warm")
if len(sys.argv) > 4:
    distributed.initialize(timeout=float(sys.argv[4]))
if fault == "SIGSTOP":
    distributed.barrier("nobody is still in the patient one")
values = np.ones(3)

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
    if fault == "raise-with-own-hook":
        sys.excepthook = lambda *_: print("handled by the program")
        raise ValueError("the batch is empty")
    if fault == "ctrl-c-in-call":
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        distributed.barrier("never")
    if fault.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[fault])
    if fault == "hold-gil":
        ctypes.PyDLL(None).sleep(100)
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
