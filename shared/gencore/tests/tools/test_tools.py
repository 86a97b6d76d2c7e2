import json
import shutil
import subprocess
import sys

import pytest
import torch
from toy_trainer import train

from gencore.runs.history import History
from gencore.tools.cli import main


@pytest.fixture
def gencore(monkeypatch, capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["gencore", *map(str, arguments)])
        try:
            main()
        except SystemExit as exit:
            assert exit.code == status
            return capsys.readouterr().err
        assert status == 0
        return capsys.readouterr().out

    return call


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, post_hoc_ema=True, post_hoc_every=4, keep_last=2)
    return folder


def test_inspect_describes_a_run_a_checkpoint_and_an_export(gencore, run):
    checkpoint, export = run / "checkpoints" / "step-00000004", run / "model.safetensors"
    wanted = {
        run: {"kind": "run", "finished": True, "checkpoints": [4, 6], "snapshots": [4, 6]},
        checkpoint: {"kind": "checkpoint", "step": 4, "values": 26, "model": {"width": 5}},
        export: {"kind": "export", "step": 6, "values": 26, "bytes": export.stat().st_size},
    }
    for path, facts in wanted.items():
        summary = json.loads(gencore("inspect", path, "--json"))
        assert summary | facts == summary and summary["settings"]["lr"] == 0.01
        assert f"kind: {facts['kind']}\n" in (text := gencore("inspect", path))
        assert "package: toy\n" in text


def test_inspect_names_damage_and_reads_foreign_weights_safely(gencore, run, tmp_path):
    copy = shutil.copytree(run / "checkpoints" / "step-00000004", tmp_path / "copy")
    (copy / "state.json").write_text("{}")
    assert "state.json does not match its hash" in gencore("inspect", copy, status=2)
    torch.save({"ema": {"w": torch.ones(3, 4)}, "step": 1}, tmp_path / "other.pt")
    assert "entries: ema, step\ntensors: 1\nvalues: 12" in gencore("inspect", tmp_path / "other.pt")
    torch.save({"model": torch.nn.Tanh()}, tmp_path / "code.pt")
    assert "could run code" in gencore("inspect", tmp_path / "code.pt", status=2)


def test_report_refuses_what_is_no_run_and_spares_other_files(gencore, run, tmp_path):
    out = tmp_path / "page.html"
    assert f"{tmp_path} is not a run" in gencore("report", run, tmp_path, "--out", out, status=2)
    for _ in range(2):
        gencore("report", run, "--out", out)
    out.write_text("mine")
    assert "is not a report" in gencore("report", run, "--out", out, status=2)
    assert out.read_text() == "mine"


def test_doctor_sums_over_two_ranks(gencore):
    printed = gencore("doctor", "--device", "cpu")
    assert f"torch {torch.__version__.partition('+')[0]}" in printed
    assert "launcher    none" in printed and "right, over 2 × cpu on 1 machine(s)" in printed


def test_doctor_uses_the_launchers_ranks():
    launch = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python", sys.executable, "-c"]
    code = "from gencore.tools.cli import main; main()"
    printed = subprocess.check_output([sys.executable, *launch, code, "doctor", "--device=cpu"])
    assert printed.count(b"torchrun: 2 rank(s)") == printed.count(b"right, over 2") == 1


def test_an_edited_log_keeps_its_last_line_and_names_a_bad_one(run, tmp_path, capsys):
    shutil.copy(run / "config.yaml", tmp_path)
    lines = (run / "metrics.jsonl").read_text().splitlines()
    (tmp_path / "metrics.jsonl").write_text("\r\n".join([lines[0], "", lines[1] + ",", lines[2]]))
    assert [step for step, _ in History.read(tmp_path).series["loss"]] == [1, 3]
    assert "1 line(s) of" in (warning := capsys.readouterr().err) and "first line 3" in warning
