"""Time and memory of planning, tracing and mesh search included. Each case has its own process.

python -m benchmarks.plan_speed
"""

import dataclasses
import resource
import subprocess
import sys
import time

CASES = {
    "llama, 256 chips, 64 sequences": ("llama", "v5e:16x16", {}),
    "llama, 256 chips, 256 sequences": ("llama", "v5e:16x16", {"batch": 256}),
    "llama, 256 GPUs": ("llama", "h100:256", {}),
    "nnx_vit, 24 layers": ("nnx_vit", "v5e:4x4", {}),
    "nnx_vit, 6 layers": ("nnx_vit", "h100:64", {"layers": 6}),
    "nnx_vit, 60 layers": ("nnx_vit", "h100:64", {"layers": 60}),
}


def measure(case):
    import jax

    import meshwright as mw
    from benchmarks import workloads

    name, target, changes = CASES[case]
    workload = workloads.load(name)
    full = workload.SIZES["full"]
    resized = getattr(full, "_replace", None) or (lambda **new: dataclasses.replace(full, **new))
    workload.SIZES["full"] = resized(**changes)
    args = workload.abstract_args("full")
    step = jax.jit(workload.step, donate_argnums=workload.DONATE)
    start = time.perf_counter()
    plan = mw.plan(step, target)(*args)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    start = time.perf_counter()
    jax.clear_caches()
    step.trace(*args)
    tracing = time.perf_counter() - start
    print(
        f"| {case} | {target} | {len(plan.candidates)} | {plan.gap:.1%} | {seconds:.1f} s "
        f"| {seconds / tracing:.0f} | {peak:.2f} GB |"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print("| Step | Target | Meshes | Gap | Time | Over JAX's tracing | Memory |", flush=True)
        for case in CASES:
            subprocess.run([sys.executable, "-m", __spec__.name, case], check=True, timeout=600)
