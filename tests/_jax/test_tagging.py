import re

import jax
import pytest

from benchmarks import workloads
from meshwright._jax.executable import _compile
from meshwright._jax.lowering import lower
from meshwright._jax.stages import Program, trace


def instructions(text):
    return sorted(re.findall(r"= (\S+) ([\w-]+)\(", text))


@pytest.mark.parametrize(("name", "layout"), [("decode", "data_tp"), ("moe", "expert")])
def test_numbering_operations_does_not_change_what_is_compiled(name, layout):
    step, args = workloads.by_hand(workloads.load(name), layout, "tiny", jax.devices())
    tagged = _compile(lower(trace(Program(step, args, {})), None), {})
    plain = step.lower(*args).compile().as_text()
    assert instructions(tagged.hlo_modules()[0].to_string()) == instructions(plain)
