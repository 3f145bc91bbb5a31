"""Let repeated layers share their choices. A wrong match costs optimality, never correctness."""

from collections import Counter
from collections.abc import Hashable, Mapping

from meshwright.graph.nodes import Op
from meshwright.planner.groups import Groups

#: A program with no more choices than this is solved as it is.
MOST_CHOICES = 300
_ROUNDS = 3


def fold(groups: Groups) -> dict[Op, int]:
    """For each operation that chooses, the number of its choice.

    Two operations share a number if they and their neighbours, a few steps out, look the same.
    """
    roots = groups.roots()
    choosers = [op for op in groups.forms if op not in groups.leads]
    if len(choosers) <= MOST_CHOICES:
        return {op: n for n, op in enumerate(choosers)}
    contacts: dict[Op, list[tuple[Hashable, Op]]] = {op: [] for op in choosers}
    for op, form in groups.forms.items():
        for slot, value in enumerate(op.operands):
            if groups.is_placed(value):
                maker = groups.makers[value][0]
                if roots[maker] is not roots[op]:
                    link = op.name, form, slot, maker.name
                    contacts[roots[op]].append(((*link, "from"), roots[maker]))
                    contacts[roots[maker]].append(((*link, "to"), roots[op]))
    looks = _numbered({op: (op.name, groups.forms[op], op.region.count) for op in choosers})
    for done in range(_ROUNDS):
        finer = _numbered(
            {
                op: (looks[op], frozenset((link, looks[other]) for link, other in contacts[op]))
                for op in choosers
            }
        )
        if done and max(finer.values()) >= 2 * MOST_CHOICES:
            break
        looks = finer
    # Splitting products by columns and by rows in turn needs odd and even layers kept apart.
    seen: Counter[int] = Counter()
    by_turns = {}
    for op, look in looks.items():
        by_turns[op] = look, seen[look] % 2
        seen[look] += 1
    alternating = _numbered(by_turns)
    return alternating if max(alternating.values()) < MOST_CHOICES else looks


def _numbered(keys: Mapping[Op, Hashable]) -> dict[Op, int]:
    numbers: dict[Hashable, int] = {}
    return {op: numbers.setdefault(key, len(numbers)) for op, key in keys.items()}
