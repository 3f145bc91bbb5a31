"""The calling thread's current mesh. `jax.set_mesh` sets it too, but only outside `jit`."""

from typing import Any

from jax._src import config, core
from jax._src import mesh as mesh_lib

_home: Any = mesh_lib if hasattr(mesh_lib, "device_context") else config  # moved after 0.10

#: Thread-local settings that are part of the keys of JAX's caches. `swap_local` sets one and
#: returns a token with which `set_local` restores it.
abstract_setting = _home.abstract_mesh_context_manager
concrete_setting = _home.device_context

NO_DEVICES = mesh_lib.empty_concrete_mesh
current_devices = mesh_lib.get_concrete_mesh
outside_transformations = core.trace_state_clean
