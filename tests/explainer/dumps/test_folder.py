import pytest

import meshwright as mw

MODULE = """HloModule jit_{name}, is_scheduled=true

ENTRY %main (x: f32[{size}]) -> f32[{size}] {{
  ROOT %x = f32[{size}]{{0}} parameter(0), metadata={{op_name="x"}}
}}
"""


def write(folder, number, name, size, stage="cpu_after"):
    """A module whose file has about `size` kilobytes, and whose result that many floats."""
    file = folder / f"module_{number:04}.jit_{name}.{stage}_optimizations.txt"
    file.write_text(MODULE.format(name=name, size=size) + "\n" * 1000 * size)
    return file


@pytest.mark.parametrize(
    ("modules", "main"),
    [
        ({"add": 1, "forward": 9}, "forward"),
        ({"init_state": 40, "eval_step": 12, "train_step": 10}, "train_step"),
        ({"init": 30, "forward": 9, "dynamic_update_slice": 1}, "forward"),
        ({"update_metrics": 1, "simulate": 40}, "simulate"),
        ({"convert_element_type": 1, "eval_step": 5}, "eval_step"),
    ],
)
def test_the_main_module_is_chosen_and_the_rest_are_listed(modules, main, tmp_path):
    for number, (name, size) in enumerate(modules.items()):
        write(tmp_path, number, name, size)
    report = mw.explain_dump(tmp_path)
    assert (report.function, set(report.dump.others)) == (main, modules.keys() - {main})


def test_a_module_is_chosen_by_name_or_number(tmp_path):
    for number, name, size in ((1, "step", 3), (7, "step", 2), (9, "add", 1)):
        write(tmp_path, number, name, size)
    assert mw.explain_dump(tmp_path).dump.others == ("step:7", "add")
    sizes = {"step": 3, "step:7": 2, "7": 2, "module_0007": 2, "add": 1, "jit_add": 1}
    assert {fn: mw.explain_dump(tmp_path, fn=fn).outputs[0].bytes // 4 for fn in sizes} == sizes
    with pytest.raises(mw.MeshwrightError, match="no module `ad`\nfix: did you mean add"):
        mw.explain_dump(tmp_path, fn="ad")
    with pytest.raises(mw.MeshwrightError, match="holds only `add`"):
        mw.explain_dump(write(tmp_path, 9, "add", 1), fn="step")


def test_a_module_that_was_numbered_anew_is_still_one(tmp_path):
    write(tmp_path, 3, "step", 9, stage="before")
    compiled = write(tmp_path, 6, "step", 9)
    dump = mw.explain_dump(tmp_path).dump
    assert (dump.file, dump.others) == (str(compiled), ())


def test_a_step_whose_compile_never_ended_is_not_passed_over_in_silence(tmp_path):
    write(tmp_path, 0, "add", 1)
    write(tmp_path, 1, "train_step", 9, stage="before")
    with pytest.raises(mw.MeshwrightError, match=r"(?s)`train_step` only from before.*--fn: add"):
        mw.explain_dump(tmp_path)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ([], "an empty folder"),
        (["notes.txt"], "no XLA dump in it"),
        (["module_0001.jit_f.cpu_after_optimizations.hlo.pb.gz"], "only packed files"),
        (["module_0001.jit_f.cpu_after_optimizations.html"], "no optimised module as text"),
        (["host0/module_0001.jit_f.cpu_after_optimizations.txt"], "subfolders\nfix: .*host0"),
    ],
)
def test_a_folder_without_a_module_names_the_cause(files, complaint, tmp_path):
    for file in (tmp_path / name for name in files):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    with pytest.raises(mw.MeshwrightError, match=complaint):
        mw.explain_dump(tmp_path)
