import dataclasses
import json
from typing import Any

from hypothesis import given
from hypothesis import strategies as st

from meshwright.model import saved

FORMAT = saved.Format("box", version=1)
TEXT = st.text('a"\\\n,[{é')
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=6,
)


@dataclasses.dataclass
class Box:
    content: Any


@given(VALUES)
def test_the_text_is_json_for_the_same_data(value):
    assert json.loads(saved.to_json(Box(value), FORMAT))["content"] == value


def test_a_short_list_takes_one_line_unless_it_holds_objects():
    content = {"layout": (("x", "y"), ()), "rows": ({"shape": (8, 4)},), "long": ("a" * 40,) * 2}
    assert saved.to_json(Box(content), FORMAT).splitlines()[3:] == [
        ' "content": {',
        '  "layout": [["x", "y"], []],',
        '  "rows": [',
        "   {",
        '    "shape": [8, 4]',
        "   }",
        "  ],",
        '  "long": [',
        f'   "{"a" * 40}",',
        f'   "{"a" * 40}"',
        "  ]",
        " }",
        "}",
    ]
