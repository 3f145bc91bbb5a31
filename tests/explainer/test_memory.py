import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import meshwright as mw
from benchmarks import workloads
from meshwright.hardware.chips import CHIPS
from tests.programs import array, explain, is_marked, on, warnings_of


@pytest.mark.parametrize(("name", "layout"), [("llama", "fsdp"), ("decode", "data_tp")])
def test_memory_is_what_xla_reserves_for_the_untouched_program(name, layout):
    step, args = workloads.by_hand(workloads.load(name), layout, "tiny", jax.devices())
    report, stats = mw.explain(step)(*args), step.lower(*args).compile().memory_analysis()
    memory = report.memory
    assert memory.argument_bytes == stats.argument_size_in_bytes
    assert memory.temporary_bytes == stats.temp_size_in_bytes
    assert memory.output_bytes == stats.output_size_in_bytes - stats.alias_size_in_bytes
    alive = sum(buffer.bytes for buffer in memory.buffers if buffer.kind == "temporary")
    assert 0.5 * memory.temporary_bytes < alive <= memory.temporary_bytes
    assert report.fits is None
    assert all(event.source for event in (*report.collectives, *report.copies))
    assert not warnings_of(report)


def attend(x):
    scores = x @ x.T  # cause
    return jnp.sort(scores)[:, :8] * 2


def test_the_largest_buffer_at_the_peak_has_its_line():
    largest = explain(attend, array(2048, 16)).memory.buffers[0]
    assert (largest.kind, largest.bytes) == ("temporary", 2048 * 2048 * 4)
    assert largest.source.line in range(
        attend.__code__.co_firstlineno + 1, attend.__code__.co_firstlineno + 3
    )


def test_stacked_residuals_belong_to_the_line_that_makes_them():
    def fn(x):
        def layer(x, _):
            return jnp.exp(x), None  # cause

        return jax.grad(lambda x: lax.scan(layer, x, length=50)[0].sum())(x)

    largest = explain(fn, array(128, 128)).memory.buffers[0]
    assert largest.shape == "f32[50,128,128]"
    assert is_marked(largest.source)


def test_a_program_too_large_for_its_chip_is_an_error():
    small = mw.Target(dataclasses.replace(CHIPS["cpu"], memory_bytes=8 * 2**20), (1,))
    assert explain(attend, array(256, 16), target=small).fits is True
    report = explain(attend, array(2048, 16), target=small)
    assert report.fits is False
    assert (report.findings[0].code, report.findings[0].severity) == ("out-of-memory", "error")


def test_a_large_replicated_argument_is_a_warning_until_it_is_sharded():
    def fn(table, x):
        return x @ table  # cause

    x = array(64, 16384, at=on())
    (finding,) = warnings_of(explain(fn, array(16384, 8192, at=on()), x))
    assert finding.code == "large-replicated"
    assert "`table`" in finding.message
    assert is_marked(finding.source)
    assert not warnings_of(explain(fn, array(16384, 8192, at=on(None, "d")), x))


def test_a_large_replicated_temporary_is_a_warning():
    def fn(x, v):
        return x + jnp.sort(jnp.outer(v, v))[:, 0]  # cause

    (finding,) = warnings_of(explain(fn, array(8, 8192, at=on("d")), array(8192, at=on())))
    assert finding.code == "large-replicated"
    assert is_marked(finding.source)
