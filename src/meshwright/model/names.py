"""What the name of a function says of its part in a training program."""

import re

STEP_WORDS = frozenset({"step", "train", "update"})
EVALUATION_WORDS = frozenset({"eval", "evaluate", "val", "valid", "validate", "validation", "test"})


def words_of(name: str) -> set[str]:
    """`trainStep_v2` as train, step and v."""
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
