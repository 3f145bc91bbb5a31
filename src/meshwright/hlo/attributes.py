"""The attributes of an instruction in HLO text, each read into its field of the proto.

Those that no analysis needs have no entry, so a new one in a later release does no harm.
"""

import re
from collections.abc import Callable
from typing import Any

from meshwright.hlo.syntax import STRING, items, numbers, unquote

_METADATA = re.compile(rf"(?<!\w)(\w++)=({STRING}|\d++)")
_NAME = r"'((?:[^'\\]++|\\.)*+)'"
_MESH_AXIS = re.compile(rf"{_NAME}=(\d++)")
_AXIS_REF = re.compile(rf"{_NAME}(?::\((\d++)\)(\d++))?")
_MESH = re.compile(rf"mesh\[((?:{_NAME}=\d++,? ?)*+)\](?:, device_ids=\((.*?)\)(?= \{{|, \[))?")
_IOTA = re.compile(r"\[([\d,]++)\](?:T\(([\d,]++)\))?")
_ALIAS = re.compile(r"\{([\d, ]*+)\}: \((\d++), \{([\d, ]*+)\}")
_LABELS = re.compile(r"([^_]++)_([^-]++)->(.++)")


def _metadata(proto: Any, text: str) -> None:
    fields = dict(_METADATA.findall(text))
    proto.metadata.op_name = unquote(fields.get("op_name", ""))
    proto.metadata.frame_id = int(fields.get("stack_frame_id", 0))
    if "scheduling_name" in fields:
        proto.metadata.scheduling_name = unquote(fields["scheduling_name"])


def _replica_groups(proto: Any, text: str) -> None:
    if text.startswith("{"):
        for group in items(text):
            proto.listed_groups.groups.add(ids=numbers(group))
    elif text.startswith("["):
        sizes, _, order = text.partition("<=")
        proto.iota_groups.count, proto.iota_groups.size = numbers(sizes)
        _fill_iota(proto.iota_groups, order)
    else:
        groups = proto.mesh_groups
        rest = _fill_mesh(groups.mesh, text)
        names = [axis.name for axis in groups.mesh.axes]
        for name, before, size in _AXIS_REF.findall(rest):
            axis = groups.axes.add(index=names.index(unquote(f"'{name}'")))
            if size:
                axis.part.pre_size, axis.part.size = int(before), int(size)


def _fill_mesh(mesh: Any, text: str) -> str:
    """Returns what follows the mesh."""
    if not (found := _MESH.match(text)):
        raise ValueError(f"{text:.60} is not a spelling of devices that meshwright knows")
    for name, size in _MESH_AXIS.findall(found[1]):
        mesh.axes.add(name=unquote(f"'{name}'"), size=int(size))
    if (order := found[3] or "").startswith("["):
        _fill_iota(mesh.iota, order)
    else:
        mesh.device_ids.extend(numbers(order))
    return text[found.end() :]


def _fill_iota(proto: Any, text: str) -> None:
    if not (found := _IOTA.fullmatch(text)):
        raise ValueError(f"{text:.60} is not an order of devices")
    proto.reshape.extend(numbers(found[1]))
    proto.transpose.extend(numbers(found[2] or ""))


def _sharding(proto: Any, text: str) -> None:
    """Only the mesh is kept, for the names of its axes."""
    if (start := text.find("{mesh[")) >= 0:
        _fill_mesh(proto.sharding.named.mesh, text[start + 1 :])


def _pairs(proto: Any, text: str) -> None:
    for source, target in map(numbers, items(text)):
        proto.pairs.add(source=source, target=target)


def _window(proto: Any, text: str) -> None:
    given = dict(part.split("=") for part in text[1:-1].split())
    fields = {"stride": "stride", "rhs_dilate": "dilation", "lhs_dilate": "base_dilation"}
    for n, size in enumerate(numbers(given.get("size", ""))):
        steps = {f: numbers(given[key])[n] if key in given else 1 for key, f in fields.items()}
        low = numbers(given["pad"])[2 * n] if "pad" in given else 0
        proto.window.dimensions.add(size=size, padding_low=low, **steps)


def _dim_labels(proto: Any, text: str) -> None:
    if not (found := _LABELS.fullmatch(text)):
        raise ValueError(f"{text:.60} does not label a convolution")
    (image, kernel, result), into = found.groups(), proto.convolution
    into.kernel_input_feature = kernel.index("i")
    into.output_batch, into.output_feature = result.index("b"), result.index("f")
    for digit in sorted(filter(str.isdigit, image)):
        into.input_spatial.append(image.index(digit))
        into.output_spatial.append(result.index(digit))


def aliases(text: str) -> list[tuple[list[int], int, list[int]]]:
    """Each entry of `{ {1}: (0, {}) }`: the part of the result, the input and the part of that."""
    return [(numbers(out), int(n), numbers(part)) for out, n, part in _ALIAS.findall(text)]


def _aliasing(proto: Any, text: str) -> None:
    for index, operand, _ in aliases(text):
        proto.aliasing.add(output_index=index, operand=operand)


def _field(name: str, convert: Callable[[str], Any]) -> Callable[[Any, str], None]:
    return lambda proto, text: setattr(proto, name, convert(text))


def _config(text: str) -> bytes:
    return (unquote(text) if text.startswith('"') else text).encode()


READERS: dict[str, Callable[[Any, str], None]] = {
    "metadata": _metadata,
    "replica_groups": _replica_groups,
    "source_target_pairs": _pairs,
    "sharding": _sharding,
    "window": _window,
    "dim_labels": _dim_labels,
    "output_to_operand_aliasing": _aliasing,
    "backend_config": _field("config", _config),
    "channel_id": _field("channel_id", int),
    "custom_call_target": _field("target", unquote),
    "direction": _field("direction", str),
    "index": _field("tuple_index", int),
    "dimensions": lambda proto, text: proto.dimensions.extend(numbers(text)),
    "lhs_contracting_dims": lambda proto, text: proto.dot.lhs_contracting.extend(numbers(text)),
}
