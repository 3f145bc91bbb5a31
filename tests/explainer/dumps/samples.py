"""Real dumps of one small training step, each with the report that a live `explain` gave.

`python -m tests.explainer.dumps.samples TARGET` saves that target's again, for this JAX release.
"""

import io
import re
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import meshwright as mw
from meshwright._jax.backends import devices_for
from meshwright.hardware.target import parse_target

DATA = Path(__file__).parents[2] / "data" / "dumps"
NAMES = [f"{chip}-jax{v}" for chip in ("cpu", "v5e", "h100") for v in ("0.10.2", "0.12.1")]
_READ = re.compile(
    r"_optimizations(\.txt|\.hlo\.pb|-buffer-assignment\.txt|-memory-usage-report\.txt)$"
    r"|module\.mlir$|gpu_target_config|cl_\d+/topology"
)


def program(devices):
    grid = np.reshape(devices, (4, 2))
    if devices[0].platform == "tpu":
        grid = mesh_utils.create_device_mesh((4, 2), devices, allow_split_physical_axes=True)
    mesh = Mesh(grid, ("data", "model"))

    def on(*spec):
        return NamedSharding(mesh, PartitionSpec(*spec))

    def layer(x, w):
        y = x @ w
        return lax.with_sharding_constraint(jnp.tanh(y), on("data", "model")), None

    def loss(params, x):
        x, _ = lax.scan(layer, x, params["w"])
        return (x * params["b"]).sum()

    def train_step(params, x, log, step):
        value, grads = jax.value_and_grad(loss)(params, x)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        shifted = jnp.roll(x, 1, 0)
        return params, log.at[step].set(value), shifted

    def array(*shape, at, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=at)

    params = {"w": array(3, 256, 256, at=on(None, "data", "model")), "b": array(256, at=on())}
    rest = array(512, 256, at=on("data")), array(2**18, at=on()), array(at=on(), dtype="int32")
    return jax.jit(train_step, donate_argnums=0), (params, *rest)


def dump(target, folder):
    """Compile with JAX alone, as a job on that hardware would. Returns the live report."""
    step, args = program(devices_for(parse_target(target)))
    forms = {"xla_dump_hlo_as_text": True, "xla_dump_hlo_as_proto": True}
    step.lower(*args).compile({"xla_dump_to": str(folder), **forms})
    step, args = program(jax.devices())
    return mw.explain(step, target=target)(*args)


def unpack(name, folder, form=None):
    """`form` is ".txt" or ".pb", to leave out the other. Returns the live report."""
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        for member in archive:
            file = folder / member.name
            if (
                form is None
                or file.stem == "topology"
                or file.suffix not in {".txt", ".pb"} - {form}
            ):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    return mw.Report.load(folder / "live.json")


def compiled_file(folder, form=".txt"):
    (file,) = folder.glob(f"*after_optimizations{'.hlo.pb' if form == '.pb' else form}")
    return file


def _save(target):
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # no local paths
    DATA.mkdir(exist_ok=True)
    saved = DATA / f"{target.partition(':')[0]}-jax{jax.__version__}.tar.xz"
    with tempfile.TemporaryDirectory() as temporary, tarfile.open(saved, "w:xz") as archive:
        folder = Path(temporary)
        live = dump(target, folder).to_json().replace(f"{Path(__file__).parent}/", "")
        files = {"live.json": live.encode()}
        for file in sorted(folder.rglob("*")):
            if _READ.search(file.as_posix()):
                files[file.relative_to(folder).as_posix()] = file.read_bytes()
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    _save(sys.argv[1])
