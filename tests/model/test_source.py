import meshwright
from meshwright.model.source import Source, user_frames

JAX, FLAX, THEIRS = (Source(f"/env/site-packages/{p}/x.py", 1) for p in ("jax", "flax", "theirs"))
OURS, MODEL, CALLER = (
    Source(meshwright.__file__, 1),
    Source("/p/model.py", 1),
    Source("/p/run.py", 1),
)


def test_library_frames_and_those_outside_the_analysis_are_dropped():
    assert user_frames([JAX, FLAX, MODEL, JAX, OURS, CALLER]) == [MODEL]


def test_an_installed_program_stands_in_for_the_users():
    assert user_frames([JAX, FLAX, THEIRS, JAX, OURS, CALLER]) == [THEIRS]
