"""The plugin, in real runs of pytest."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import meshwright as mw
from meshwright.testing.devices import simulate
from tests.gates.steps import GATHER, report_of

SNAPSHOTS = """
import pytest, meshwright as mw

class TestStep:
    @pytest.mark.parametrize("name", ["a", "b"])
    def test_cost(self, meshwright_snapshot, name):
        meshwright_snapshot(mw.Report.load(f"{name}.json"))
"""


def run_pytest(folder, code, *words):
    """Only the plugin's own entry point is loaded, which halves the time that pytest takes."""
    (folder / "test_it.py").write_text(code)
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_NUM")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "meshwright", "-W", "error", *words],
        env=env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=folder, capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    return done.returncode, done.stdout + done.stderr


def test_a_suite_that_does_not_use_it_pays_nothing(tmp_path):
    code = """
import os, sys
def test_it():
    ours = {name for name in sys.modules if name.startswith(("meshwright", "jax", "numpy", "rich"))}
    assert ours == {"meshwright", "meshwright.pytest_plugin"}
    assert "JAX_NUM_CPU_DEVICES" not in os.environ
"""
    status, output = run_pytest(tmp_path, code)
    assert status == 0 and "= meshwright =" not in output, output


def test_snapshots_are_recorded_under_xdist_and_then_gate(tmp_path):
    for name in "ab":
        report_of("sound").save(tmp_path / f"{name}.json")
    status, output = run_pytest(tmp_path, SNAPSHOTS, "-p", "xdist", "-n1", "--meshwright-update")
    assert status == 0 and output.count(": recorded teststep.test_cost-") == 2, output
    report_of("moved").save(tmp_path / "a.json")
    report_of("gathers").save(tmp_path / "b.json")
    status, output = run_pytest(tmp_path, SNAPSHOTS)
    assert status == 1 and "1 failed, 1 passed" in output and "test_cost[b] - Assert" in output
    assert GATHER in output and "snapshots.py" not in output


def test_devices_are_there_before_a_conftest_starts_jax(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options]\nmeshwright_devices = 6")
    (tmp_path / "conftest.py").write_text("import jax\njax.devices()")
    status, output = run_pytest(
        tmp_path, "import jax\ndef test_it(): assert jax.device_count() == 6"
    )
    assert status == 0, output


@pytest.mark.parametrize(
    ("count", "complaint"),
    [("many", "give a number"), (0, "give a number"), (3, "already started")],
)
def test_devices_that_cannot_be_had_are_refused(count, complaint):
    jax.devices()
    with pytest.raises(mw.MeshwrightError, match=complaint):
        simulate(count)


def test_the_fixture_gives_more_devices_than_jax_started_with(meshwright_devices):
    assert meshwright_devices(2) == jax.devices()[:2]
    mesh = mw.make_mesh({"x": 12}, devices=meshwright_devices(12))
    x = jax.device_put(np.arange(24), jax.NamedSharding(mesh, jax.P("x")))
    assert len(x.addressable_shards) == 12 and x.sum() == 276
