"""Files that are foreign, cut off or damaged give a message, and never a wrong report."""

import gzip
import random
import re

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshwright as mw
from meshwright.explainer.dumps.files import LARGEST_FILE
from tests.explainer.dumps.samples import compiled_file, unpack
from tests.programs import array, on

PATCHES = [b"", b"0", b"7", b"-1", b"99999999999", b"\n", b"}", b"(", b'"', b"#", b"\xff", b"\x00"]


def lowered():
    return jax.jit(lambda x: x.sum()).lower(array(64, at=on("d")))


@pytest.fixture(scope="module", params=["v5e-jax0.12.1.txt", "h100-jax0.10.2.pb"])
def sample(request, tmp_path_factory):
    folder, (name, _, form) = tmp_path_factory.mktemp("dump"), request.param.rpartition(".")
    unpack(name, folder, f".{form}")
    return compiled_file(folder, f".{form}")


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: b"", "is empty"),
        (lambda: lowered().as_text(debug_info=True).encode(), "is StableHLO"),
        (lambda: lowered().as_text("hlo").encode(), "from before XLA finished partitioning"),
        (
            lambda: lowered().compiler_ir("hlo").as_serialized_hlo_module_proto(),
            "from before XLA finished partitioning",
        ),
        (lambda: str(jax.make_jaxpr(abs)(1.0)).encode(), "is a jaxpr"),
        (lambda: gzip.compress(b"HloModule m"), "compressed with gzip\nfix: .*gunzip"),
        (lambda: b'{"format": "meshwright-report"}', "is JSON"),
        (lambda: b"BufferAssignment:\n", "only a description of a module's memory"),
        (lambda: random.Random(0).randbytes(4096), "neither HLO text nor an HLO proto"),
        (lambda: b"HloModule m\nENTRY e {\n  x = f32[] negate(y)\n}\n", "line 3: 'y' is used"),
        (
            lambda: b"HloModule m\nENTRY e {\n  x = f99[] parameter(0)\n}\n",
            r"f99\[\] is not a type",
        ),
        (lambda: b"HloModule m\nENTRY e {\n  x = " + b"(" * 10**5 + b"\n}\n", "damaged at line 3"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(make, complaint, tmp_path):
    (tmp_path / "file").write_bytes(make())
    with pytest.raises(mw.MeshwrightError, match=complaint):
        mw.explain_dump(tmp_path / "file")


def test_a_module_from_before_optimisation_points_to_the_right_file(sample):
    (original,) = sample.parent.glob("*before_optimizations*")
    with pytest.raises(mw.MeshwrightError, match=f"not yet decided\nfix: name {sample.name}"):
        mw.explain_dump(original)


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(LARGEST_FILE + 1)  # sparse
    monkeypatch.delattr("pathlib.Path.read_bytes")
    with pytest.raises(mw.MeshwrightError, match=r"the limit .* is 1\.0 GiB"):
        mw.explain_dump(tmp_path / "huge.txt")


def test_calls_that_unfold_without_bound_are_refused(tmp_path):
    text = "HloModule m, is_scheduled=true\nc0 {\n  x = f32[] parameter(0)\n}\n"
    for n in range(40):
        text += f"{'ENTRY ' * (n == 39)}c{n + 1} {{\n  x = f32[] parameter(0)\n"
        text += f"  y = f32[] call(x), to_apply=c{n}\n  z = f32[] call(y), to_apply=c{n}\n}}\n"
    (tmp_path / "m").write_text(text)
    with pytest.raises(mw.MeshwrightError, match="unfold to more than"):
        mw.explain_dump(tmp_path / "m")


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_a_file_cut_anywhere_is_said_to_be_cut_off(sample, seed):
    data, cut = sample.read_bytes(), sample.with_name("cut")
    cut.write_bytes(data[: random.Random(seed).randrange(30, len(data) - 10)])
    with pytest.raises(mw.MeshwrightError, match="cut off"):
        mw.explain_dump(cut)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_any_damage_gives_a_report_or_a_message(sample, seed):
    check_damage(sample, random.Random(seed))


def check_damage(sample, rng):
    others = [f for f in sorted(sample.parent.rglob("*.*")) if f.is_file() and f.stem != "live"]
    file = sample if rng.random() < 0.7 else rng.choice(others)
    whole = data = file.read_bytes()
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        if file.suffix == ".pb":  # a change of length is caught at once, so keep it
            data = (
                data[:at] + bytes([rng.choice([0, 1, 2, 127, rng.randrange(256)])]) + data[at + 1 :]
            )
        else:
            at += found.start() if (found := re.search(rb"\d", data[at:])) else 0
            data = data[:at] + rng.choice(PATCHES) + data[at + rng.choice([0, 1, 1, 300]) :]
    file.write_bytes(data)
    try:
        report = mw.explain_dump(sample)
    except mw.MeshwrightError as error:
        assert error.fix
    else:
        assert mw.Report.from_json(report.to_json()) == report
        assert "Network" in str(report)
    finally:
        file.write_bytes(whole)
