import jax
import pytest
from jax import lax

from tests.programs import array, explain


@pytest.mark.parametrize(
    "options",
    [
        {"window_strides": (1, 1), "padding": "SAME"},
        {"window_strides": (2, 3), "padding": "VALID", "rhs_dilation": (2, 1)},
        {"window_strides": (1, 1), "padding": ((2, 2), (1, 0)), "lhs_dilation": (2, 2)},
    ],
)
def test_a_convolution_counts_as_xla_counts_it(options):
    def fn(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
        )

    args = array(2, 12, 12, 4), array(3, 3, 4, 8)
    assert explain(fn, *args).flops == jax.jit(fn).lower(*args).cost_analysis()["flops"]


def test_products_in_a_loop_of_unknown_length_have_no_total():
    def fn(x):
        return lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x)

    assert explain(fn, array(64, 64)).flops is None
