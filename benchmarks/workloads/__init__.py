"""Training, inference and simulation steps, each with the layouts one would write by hand."""

import importlib

import jax
from jax.sharding import AxisType, NamedSharding

NAMES = ("llama", "moe", "decode", "stencil", "nnx_vit")


def load(name):
    return importlib.import_module(f"{__name__}.{name}")


def by_hand(workload, layout, size, devices, *, hooks=True):
    """The jitted step and its abstract arguments under one of the workload's own layouts.

    `devices` is a list of devices, or a number of them for an abstract mesh.
    """
    abstract = isinstance(devices, int)
    axes, specs = workload.LAYOUTS[layout](size, devices if abstract else len(devices))
    shape = tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes)
    mesh = jax.sharding.AbstractMesh(*shape) if abstract else jax.make_mesh(*shape, devices=devices)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    constraints = workload.ACTIVATIONS.get(layout, {}) if hooks else {}

    def hook(name, x):
        if name not in constraints:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, constraints[name]))

    def step(*args):
        results = list(workload.step(*args, hook=hook))
        for i in workload.DONATE:
            results[i] = jax.lax.with_sharding_constraint(results[i], shardings[i])
        return tuple(results)

    args = jax.tree.map(
        lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s),
        workload.abstract_args(size),
        shardings,
    )
    return jax.jit(step, donate_argnums=workload.DONATE), args
