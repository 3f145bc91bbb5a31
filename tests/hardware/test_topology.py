"""The figures here are those of "How to Scale Your Model"."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.hardware.target import parse_target
from meshwright.hardware.topology import Topology

GB = 10**9


def seconds(target, sizes, kind, axes, size=GB):
    return Topology(parse_target(target), sizes).seconds(kind, axes, size)


def test_a_gather_on_a_line_and_on_a_ring():
    line = seconds("v5e:8x4", {"x": 8, "y": 4}, "all-gather", "y", 2048 * 8192 * 2)
    assert line == pytest.approx(560e-6, rel=0.01)
    ring = seconds("v5e:16x16", {"x": 16, "y": 16}, "all-gather", "y")
    assert ring == pytest.approx(15 / 16 * GB / 9e10)


def test_the_other_collectives_are_multiples_of_a_gather():
    def time(kind, size):
        return seconds("v5e:16x16", {"x": 16, "y": 16}, kind, "y", size)

    gather = time("all-gather", GB)
    assert time("reduce-scatter", GB // 16) == pytest.approx(gather)
    assert time("all-reduce", GB) == pytest.approx(2 * gather)
    assert time("all-to-all", GB // 16) == pytest.approx(gather / 4, rel=0.1)


def test_an_axis_over_several_dimensions_uses_all_their_links():
    assert seconds("v5p:4x4x4", {"x": 64}, "all-gather", "x") == pytest.approx(
        63 / 64 * GB / (3 * 2 * 9e10)
    )


def test_a_small_message_takes_its_hops():
    assert seconds("v5p:4x4x4", {"x": 16, "y": 4}, "all-gather", "y", 256) == 2e-6


def test_the_last_axis_of_a_gpu_mesh_stays_within_a_host():
    sizes = {"data": 8, "model": 8}
    assert seconds("h100:64", sizes, "all-gather", ["model"]) == pytest.approx(
        7 / 8 * GB / 4.5e11, rel=0.02
    )
    assert seconds("h100:64", sizes, "all-gather", ["data"]) == pytest.approx(
        7 / 8 * GB / 5e10, rel=0.02
    )


@given(
    st.sampled_from(["v5e:8x16", "v4:4x4x8", "h100:128"]),
    st.lists(st.integers(0, 7), min_size=2, max_size=2),
)
def test_every_axis_gets_its_number_of_chips(target, cuts):
    low, high = sorted(cuts)
    sizes = {"a": 2**low, "b": 2 ** (high - low), "c": 2 ** (7 - high)}
    spans = Topology(parse_target(target), sizes).spans
    assert {axis: math.prod(span.size for span in spans[axis]) for axis in sizes} == sizes
