import json
import runpy
from pathlib import Path

import numpy as np

from tests.distributed.jobs import MESHWRIGHT, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"


def test_two_processes_train_the_weights_that_one_does(tmp_path, capsys):
    runpy.run_path(str(EXAMPLE))["main"](tmp_path / "one.npz")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:-1]]
    assert losses[-1] < losses[0] / 5
    status, output = run(*MESHWRIGHT, "run", "-n", 2, EXAMPLE, tmp_path / "two.npz")
    assert status == 0, output
    assert "[1]" not in output
    with np.load(tmp_path / "one.npz") as one, np.load(tmp_path / "two.npz") as two:
        assert json.loads(str(two["job"]))["size"] == 2
        for name in "hidden", "out":
            np.testing.assert_allclose(two[name], one[name], atol=1e-5)
