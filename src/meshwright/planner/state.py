"""Which result is the new value of which argument."""

import re
from collections import defaultdict
from collections.abc import Sequence

from meshwright.graph.nodes import Graph, Value
from meshwright.rules.table import Rules


def keys_of(path: str) -> list[str]:
    """`params['layers'][0].w` as its keys. Dots and slashes part them too."""
    return re.findall(r"""[^][.'"/]+""", path)


def updates(graph: Graph, rules: Rules, result_paths: Sequence[str]) -> dict[int, int]:
    """For each result that can be fed back, by position, the position of its argument.

    Both have one shape. Among rivals, the better match is made from the argument element by
    element, has more keys in common at the end of its path, or is donated.
    """
    lineage = _lineages(graph, rules)
    donated = set(graph.donated)
    by_shape = defaultdict(list)
    for position, value in enumerate(graph.arguments):
        by_shape[value.shape].append((position, value, keys_of(value.path or "")[::-1]))
    pairs = []
    for index, (result, path) in enumerate(zip(graph.results, result_paths, strict=True)):
        keys, parents = keys_of(path)[:0:-1], lineage.get(result, frozenset())
        for position, value, theirs in by_shape[result.shape]:
            related, same_type = value in parents, value.type.dtype == result.type.dtype
            if same_type or (related and value in donated):
                common = 0
                while common < min(len(keys), len(theirs)) and keys[common] == theirs[common]:
                    common += 1
                rank = not related, -common, value not in donated, len(parents) * related
                pairs.append((rank, index, position))
    found: dict[int, int] = {}
    taken = set()
    for _, index, position in sorted(pairs):
        if index not in found and position not in taken:
            found[index] = position
            taken.add(position)
    return found


def _lineages(graph: Graph, rules: Rules) -> dict[Value, frozenset[Value]]:
    """The arguments that each value comes from by light operations that keep its shape."""
    found = {value: frozenset([value]) for value in graph.arguments}
    carries = {tie[1]: tie[0] for tie in graph.ties if tie[1:]}
    for op in graph.ops:
        if rules[op].family not in ("contraction", "kernel"):
            for result in op.results:
                sources = [carries[result]] if op.name == "loop_next" else op.operands
                parents = [found[v] for v in sources if v.shape == result.shape and v in found]
                if parents:
                    found[result] = frozenset.union(*parents)
    return found
