import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshwright as mw
from tests.distributed.jobs import MESHWRIGHT, run
from tests.planner.steps import normal, train, train_args

EXAMPLE = Path(__file__).parents[2] / "examples" / "planned.py"


def test_it_plans_once_for_each_shape_and_moves_the_arguments():
    step = mw.autoshard(jax.jit(train, donate_argnums=0), memory="16 KiB")
    assert step.plan is None
    params, x = jax.device_put(train_args(), jax.devices()[3])
    params, loss = step(params, x)
    first = step.plan
    np.testing.assert_allclose(loss, train(*train_args())[1], rtol=1e-5)
    assert params["up"].sharding == first.shardings()[0]["up"]
    params, _ = step(params, x)
    assert step.plan is first
    step(params, normal(8, 16))
    assert step.plan is not first


def test_each_static_argument_gets_its_own_plan():
    @mw.autoshard
    @functools.partial(jax.jit, static_argnums=1)
    def power(x, n):
        return x**n

    assert [float(power(jnp.full(8, 2.0), n)[0]) for n in (2, 3)] == [4, 8]


def test_a_plans_warnings_are_heard():
    with pytest.warns(UserWarning, match="time limit"):
        mw.autoshard(jnp.sin, time_limit=0)(normal(8))


def test_a_plan_trains_on_two_processes_with_the_losses_of_one():
    example = runpy.run_path(str(EXAMPLE))
    weights, alone = example["init"](jax.random.key(0)), []
    for number in range(example["STEPS"]):
        weights, loss = example["step"](weights, *example["batch"](number))
        alone.append(float(loss))
    status, output = run(*MESHWRIGHT, "run", "-n", 2, "--devices-per-process", 2, EXAMPLE)
    assert status == 0, output
    assert "on cpu:4" in output
    assert "on 4 devices agrees" in output
    losses = [float(line.split()[-1]) for line in output.splitlines() if " loss " in line]
    assert losses == pytest.approx(alone, rel=1e-4)
