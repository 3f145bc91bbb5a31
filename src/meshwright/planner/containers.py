"""The containers around a plan's arguments, as text, so that a loaded plan can mirror them.

Reading imports nothing. It names only classes that the process has loaded already, and fills in
the fields of named tuples and dataclasses without running their constructors.
"""

import dataclasses
import enum
import json
import sys
from collections.abc import Sequence
from typing import Any

import jax

from meshwright._jax.stages import Program, leaf_names
from meshwright._jax.unplaced import dynamic
from meshwright.model.errors import MeshwrightError
from meshwright.planner.plan import Planned

_PLAIN: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, dict)}
_PLAIN["NoneType"] = type(None)


class _Unsayable(Exception):
    """An object that text cannot stand for."""


def positions(program: Program, arguments: Sequence[Planned], own: Sequence[Any] | None) -> Any:
    """The positional arguments, with each array's index in its place and None for the static.

    `own` are the user's, where a framework made other arguments of them.
    """
    if own is None:
        leaves, tree = jax.tree.flatten(dynamic(program)[0])
        return jax.tree.unflatten(tree, range(len(leaves)))
    names = leaf_names(program.written, tuple(own), {})
    indices = {array.path: n for n, array in enumerate(arguments)}
    return jax.tree.map(lambda leaf: indices.get(names.get(id(leaf), "")), tuple(own))


def positions_like(arguments: Sequence[Planned], like: Sequence[Any]) -> Any:
    """The same, for arguments whose arrays come in the plan's order. Others count as static."""
    pending = list(enumerate(arguments))[::-1]

    def position(path: Any, leaf: Any) -> int | None:
        shaped = hasattr(leaf, "shape")
        if pending and getattr(leaf, "shape", ()) == pending[-1][1].shape:
            return pending.pop()[0] if shaped or isinstance(leaf, int | float | complex) else None
        if shaped:
            expected = f"{pending[-1][1].path} of {pending[-1][1].shape}" if pending else "no more"
            raise MeshwrightError(
                f"like{jax.tree_util.keystr(path)} is {leaf.shape}, where the plan has {expected}",
                "pass the tuple of positional arguments that the plan was made for",
            )
        return None

    return jax.tree.map_with_path(position, tuple(like))


def encode(indices: Any) -> str | None:
    """None if some container that holds an array cannot be written down."""
    leaves, tree = jax.tree.flatten(indices)
    try:
        return json.dumps([leaves, _encode_tree(tree)], separators=(",", ":"))
    except _Unsayable:
        return None


def decode(text: str | None, count: int) -> Any:
    """The tree that `encode` was given, whose indices must be below `count`."""
    try:
        if text is None:
            raise _Unsayable("they hold objects that a file cannot")
        leaves, tree = json.loads(text)
        if not all(type(n) is int and 0 <= n < count for n in leaves):
            raise _Unsayable("the file is damaged")
        return jax.tree.unflatten(_decode_tree(tree), leaves)
    except Exception as error:  # a container's own code runs on what the file says
        raise MeshwrightError(
            f"a loaded plan cannot rebuild the containers of its arguments: {error}",
            "pass the arguments, as in plan.shardings(like=args)",
        ) from error


def _encode_tree(tree: Any) -> Any:
    if (node := tree.node_data()) is None:
        return "*"
    children = [_encode_tree(child) for child in tree.children()]
    try:
        return [_name(node[0]), _encode(node[1]), children]
    except _Unsayable:
        if tree.num_leaves:
            raise
        return ["NoneType", None, []]  # JAX takes None for the shardings of an empty container


def _decode_tree(saved: Any) -> Any:
    leaf: Any = jax.tree.structure(0)
    if saved == "*":
        return leaf
    name, data, children = saved
    node, registry = (_find(name), _decode(data)), jax.tree_util.default_registry
    return leaf.from_node_data_and_children(registry, node, [*map(_decode_tree, children)])


def _name(thing: Any) -> str:
    """How to find a class or function again."""
    own = getattr(thing, "__qualname__", "")
    name = own if _PLAIN.get(own) is thing else f"{getattr(thing, '__module__', '')}:{own}"
    if _find(name) is not thing:
        raise _Unsayable(name)
    return name


def _find(name: str) -> Any:
    if name in _PLAIN:
        return _PLAIN[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is None:
        raise _Unsayable(f"{name} is not imported")
    return found


def _encode(data: Any) -> Any:
    kind = type(data)
    if data is None or kind in (bool, int, float, str):
        return data
    if isinstance(data, type):
        return [_name(data)]
    if isinstance(data, enum.Enum):
        return [_name(kind), data.name]
    if kind in (tuple, list) or (isinstance(data, tuple) and hasattr(kind, "_fields")):
        return [_name(kind), [_encode(part) for part in data]]
    if kind is dict:
        return ["dict", [_encode(item) for item in data.items()]]
    if dataclasses.is_dataclass(data):
        fields = dataclasses.fields(data)
        return [_name(kind), {f.name: _encode(getattr(data, f.name, None)) for f in fields}]
    raise _Unsayable(kind.__name__)


def _decode(saved: Any) -> Any:
    if not isinstance(saved, list):
        return saved
    kind: Any = _find(saved[0])
    if not isinstance(kind, type):
        raise _Unsayable(f"{saved[0]} is not a class")
    if len(saved) == 1:
        return kind
    if issubclass(kind, enum.Enum):
        return kind[saved[1]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, map(_decode, saved[1]))
    if kind in (list, dict):
        return kind(map(_decode, saved[1]))
    if not dataclasses.is_dataclass(kind):
        raise _Unsayable(f"{saved[0]} is not a dataclass")
    made = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(made, field.name, _decode(saved[1][field.name]))
    return made
