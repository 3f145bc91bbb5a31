"""Run planned and hand-written steps for real, on eight simulated CPU devices.

python -m benchmarks.plan_runs [WORKLOAD ...]
"""

import dataclasses
import statistics
import sys
import time

import jax
import numpy as np

import meshwright as mw
from benchmarks import workloads

ROUNDS = 7
#: Changes to each tiny size that make a step take 100 ms or more.
SIZES = {
    "llama": {"vocab": 2048, "dim": 256, "ffn": 768, "batch": 16, "seq": 64},
    "moe": {"dim": 256, "ffn": 512, "tokens": 128},
    "decode": {"vocab": 8192, "dim": 1024, "ffn": 4096, "layers": 4, "kv_heads": 8, "context": 512},
    "stencil": (128, 128, 128),
    "nnx_vit": {"image": 32, "dim": 256, "batch": 32},
}


def resize(workload, changes):
    tiny = workload.SIZES["tiny"]
    if dataclasses.is_dataclass(tiny):
        workload.SIZES["tiny"] = dataclasses.replace(tiny, **changes)
    else:
        workload.SIZES["tiny"] = tiny._replace(**changes) if isinstance(changes, dict) else changes


def timer(workload, step, shardings):
    """A function that runs one more step, on the last one's state, and returns its seconds."""
    args = list(jax.device_put(workload.concrete_args("tiny"), shardings))

    def once():
        start = time.perf_counter()
        results = jax.block_until_ready(step(*args))
        for index in workload.DONATE:
            args[index] = results[index]
        return time.perf_counter() - start

    once()
    return once


def compare(name):
    workload = workloads.load(name)
    resize(workload, SIZES[name])
    step = jax.jit(workload.step, donate_argnums=workload.DONATE)
    plan = mw.plan(step, "cpu:8")(*workload.abstract_args("tiny"))
    timers = {"plan": timer(workload, plan.jit(step), plan.shardings())}
    for layout in workload.LAYOUTS:
        rival, args = workloads.by_hand(workload, layout, "tiny", jax.devices())
        timers[layout] = timer(workload, rival, jax.tree.map(lambda a: a.sharding, args))
    # Taking turns spreads any disturbance over all of them.
    rounds = np.array([[once() for once in timers.values()] for _ in range(ROUNDS)])
    medians = dict(zip(timers, map(statistics.median, rounds.T), strict=True))
    ours, best = medians.pop("plan"), min(medians, key=medians.get)
    print(
        f"| {name} | {ours * 1e3:.0f} ms | {best}, {medians[best] * 1e3:.0f} ms "
        f"| {ours / medians[best]:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print("| Workload | Planned | Fastest by hand | Ratio |")
    for name in sys.argv[1:] or SIZES:
        compare(name)
