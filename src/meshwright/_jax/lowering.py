"""Lower a traced program for a target, whatever devices it was written for."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax._src import dispatch, pjit, stages
from jax._src.interpreters import mlir
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding

from meshwright._jax.backends import devices_for
from meshwright._jax.stages import Traced
from meshwright._jax.tagging import Flow, tag
from meshwright.hardware.chips import CHIPS
from meshwright.hardware.target import Target
from meshwright.model.errors import MeshwrightError

_LOWERING_PLATFORMS = {"cpu": "cpu", "tpu": "tpu", "gpu": "cuda"}


@dataclass(frozen=True, slots=True)
class Lowered:
    """A program ready for the compiler.

    `devices` are in the order of the mesh. `meshes` are the axis sizes of each mesh in use, the
    commonest first. `parameters` has, for each parameter of the module, the position of its
    argument, or None for a constant or a token. The module's results start with `leading_results`
    tokens.
    """

    flow: Flow
    devices: tuple[Any, ...]
    meshes: list[dict[str, int]]
    parameters: list[int | None]
    leading_results: int
    inner: Any


def lower(traced: Traced, target: Target | None) -> Lowered:
    params, types = dict(traced.inner._params), traced.inner._meta_tys_flat
    params["jaxpr"], flow = tag(params["jaxpr"])
    shardings = [
        *(meta.sharding for meta in types if meta.committed),
        *params["in_shardings"],
        *params["out_shardings"],
        *(found for found, _ in dispatch.get_intermediate_shardings(params["jaxpr"].jaxpr)),
    ]
    used = [s.mesh for s in shardings if isinstance(s, NamedSharding)] + [params["ctx_mesh"]]
    meshes = [mesh for mesh, _ in Counter(used).most_common() if not mesh.empty]
    if meshes and not any(isinstance(mesh, Mesh) for mesh in meshes):
        # Callbacks and Explicit results lower only for real devices. Any will do.
        mesh = meshes[0]
        stand_ins = np.reshape(devices_for(Target(CHIPS["cpu"], (mesh.size,))), mesh.axis_sizes)
        params["ctx_mesh"] = Mesh(stand_ins, mesh.axis_names, mesh.axis_types)
    if meshes and target:
        _require_match(dict(meshes[0].shape), target)
    placed = _place(target, meshes[0].axis_sizes if meshes else None) if target else None
    lowering = _lower(types, params, target, traced)
    facts = lowering.compile_args
    devices = tuple(lowering._device_list)
    if target and placed:
        if len(devices) > 1:
            _require_match({"devices": len(devices)}, target)
        devices = placed[: len(devices)]
    tokens, constants = len(facts["ordered_effects"]), len(lowering.const_args)
    kept = [index - constants for index in sorted(facts["kept_var_idx"])]
    parameters = [None] * tokens + [n if 0 <= n < len(flow.arguments) else None for n in kept]
    shapes = [dict(mesh.shape) for mesh in meshes if mesh.size == len(devices)]
    return Lowered(flow, devices, shapes, parameters, tokens, lowering)


def _lower(types: list[Any], params: dict[str, Any], target: Target | None, traced: Traced) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")  # we say why
        try:
            return pjit._resolve_and_lower(
                types,
                **params,
                lowering_platforms=target and (_LOWERING_PLATFORMS[target.chip.platform],),
                lowering_parameters=mlir.LoweringParameters(),
                pgle_profiler=None,
            )
        except stages.DeviceAssignmentMismatchError as error:
            message = stages._device_assignment_mismatch_error(
                traced.name, error.args[0], types, "jit", traced.argument_paths
            )
            raise MeshwrightError(
                message, "put all arguments on the same devices", traced.defined_at
            ) from None


def _require_match(mesh: dict[str, int], target: Target) -> None:
    size = int(np.prod(list(mesh.values())))
    if size != target.size:
        axes = ", ".join(f"{name}={length}" for name, length in mesh.items())
        raise MeshwrightError(
            f"the program's mesh ({axes}) has {size} devices, but {target} has {target.size}",
            f"size the mesh from jax.device_count(), or name a target with {size} devices",
        )


def _place(target: Target, shape: tuple[int, ...] | None) -> tuple[Any, ...]:
    """The target's devices in the order that `jax.make_mesh` would give them there."""
    devices = devices_for(target)
    if shape is None or target.chip.platform != "tpu":
        return devices
    try:
        mesh = mesh_utils.create_device_mesh(shape, devices)
    except NotImplementedError:
        mesh = None
    if mesh is None or target.chip.name == "v5e":
        mesh = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return tuple(mesh.flat)
