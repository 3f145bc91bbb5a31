import meshwright as mw
from meshwright.cli.main import main
from tests.explainer.dumps.samples import compiled_file, unpack


def test_a_folder_is_explained_and_saved_with_no_compiler_for_it(tmp_path, capsys):
    unpack("h100-jax0.12.1", tmp_path)
    saved = tmp_path / "report.json"
    assert main(["explain", str(tmp_path), "--target", "h100:8", "--json", str(saved)]) == 0
    assert "train_step on h100:8, mesh data=4, model=2" in capsys.readouterr().out
    assert mw.Report.load(saved) == mw.explain_dump(tmp_path, target="h100:8")


def test_a_cut_off_file_is_not_taken_for_a_script(tmp_path, capsys):
    unpack("cpu-jax0.10.2", tmp_path)
    (tmp_path / "step").write_text(compiled_file(tmp_path).read_text()[:20000])
    assert main(["explain", str(tmp_path / "step")]) == 2
    assert "cut off" in " ".join(capsys.readouterr().err.split())


def test_a_script_need_not_end_in_py(tmp_path, capsys):
    (tmp_path / "train").write_text("import jax\njax.jit(lambda x: x + 1)(1.0)\n")
    assert main(["explain", str(tmp_path / "train")]) == 0
    assert "The result is a new buffer" in capsys.readouterr().out
