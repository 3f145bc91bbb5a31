"""The user transforms each row of a row-sharded array, which needs no communication. On jax
0.10 the whole array is gathered, as complex numbers, on every device; shard_map around the
transform avoids it. On jax 0.12 there is no collective.
"""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as S
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

F32 = jnp.float32


def fn(signals):
    tapered = signals * 0.5
    spectrum = jnp.fft.fft(tapered, axis=1)  # culprit
    return jnp.abs(spectrum)


def args():
    mesh = jax.make_mesh((8,), ("d",), axis_types=(AxisType.Auto,))
    return (S((64, 256), F32, sharding=NamedSharding(mesh, P("d", None))),)


DONATE = ()
EXPECT = {
    "0.10": {
        "collectives": {"all-gather": 1},
        "largest_collective_result_bytes": 131072,
        "culprit": "# culprit",
    },
    "0.12": {"collectives": {}},
}
