"""The programs in examples/ run."""

import shutil
import sys

import pytest
from trainers import BIN, ENV, ROOT, metrics, picture_folder, run, same_bits, weights

OWN_MODEL = ROOT / "examples" / "own_model.py"


def test_someones_own_model_learns_on_two_ranks_and_resumes_exactly(tmp_path):
    flags = ["--nproc", 2, "--width", 8, "--lr", 0.01]
    flags += ["--max-steps", 40, "--save-every", 20, "--log-every", 10]
    run([sys.executable, OWN_MODEL, *flags], cwd=tmp_path)
    run_dir = tmp_path / "runs" / "own-model"
    steady, losses = weights(run_dir), [row["loss"] for row in metrics(run_dir)]
    assert losses[-1] < 0.7 * losses[0]
    assert "data:image" in (run_dir / "report.html").read_text()

    shutil.rmtree(run_dir / "checkpoints" / "step-00000040")
    (run_dir / "model.safetensors").unlink()
    assert "after step 20" in run([sys.executable, OWN_MODEL, *flags], cwd=tmp_path).stderr
    assert same_bits(weights(run_dir), steady)


@pytest.mark.projects("seqaware-ddpm")
def test_the_comparison_of_losses_gives_a_row_for_each(tmp_path):
    tiny = "--image-size 16 --model.ch 8 --sample-every 0 --evaluation.num 4"
    tiny += " --evaluation.features demo"
    env = ENV | {"STEPS": "1", "SEEDS": "0", "SAMPLING_STEPS": "2", "PATH": f"{BIN}:{ENV['PATH']}"}
    command = [ROOT / "examples" / "compare_losses.sh", picture_folder(tmp_path / "photos", 4)]
    run([*command, *tiny.split()], cwd=tmp_path, env=env)
    header, _, *rows = (tmp_path / "runs" / "compare" / "table.md").read_text().splitlines()
    assert "fd_demo" in header.replace("\\", "")
    assert [row.split(" | ")[1:3] for row in rows] == [["32", "0"], ["16", "1"]]
