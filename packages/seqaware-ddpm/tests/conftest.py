import sys
import tarfile
from pathlib import Path

import pytest
import torch

import seqaware_ddpm
from gencore.settings import parse_training

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

TINY = """--model.ch 8 --model.ch-mult 1 2 --model.num-groups 2 --global-batch-size 4 --device cpu
--sample-every 0 --log-every 1 --sampling.timesteps 3 --evaluation.num 8"""


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GENCORE_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def train():
    """Trains with a command line, on a tiny model unless `tiny` is false."""

    def run(flags, tiny=True):
        words = (TINY.split() if tiny else []) + flags.split()
        return seqaware_ddpm.train(parse_training(seqaware_ddpm.Config, words))

    return run


@pytest.fixture(scope="session")
def run_dir(train, tmp_path_factory):
    return train(f"--max-steps 3 --run-dir {tmp_path_factory.mktemp('run')}")


@pytest.fixture
def command(monkeypatch, capsys):
    """Calls a command in this process, and returns what it printed."""
    from seqaware_ddpm import cli

    def run(name, flags, status=0):
        monkeypatch.setattr("sys.argv", [name, *flags.split()])
        capsys.readouterr()
        if status:
            with pytest.raises(SystemExit) as stop:
                getattr(cli, name)()
            assert stop.value.code == status
        else:
            getattr(cli, name)()
        return capsys.readouterr()

    return run


@pytest.fixture
def original_run(tmp_path):
    """exp/logs/tiny, as the original code wrote it after 2 epochs of 5 steps."""
    with tarfile.open(Path(__file__).parent / "checkpoints" / "tiny.tar.xz") as archive:
        archive.extractall(tmp_path / "exp" / "logs", filter="data")
    return tmp_path / "exp" / "logs" / "tiny"


@pytest.fixture
def photos(tmp_path):
    """20 random images where the original keeps CIFAR-10."""
    from gencore.pictures import to_picture

    folder = tmp_path / "exp" / "datasets" / "cifar10"
    folder.mkdir(parents=True)
    for index in range(20):
        to_picture(torch.rand(3, 20, 24)).save(folder / f"{index}.png")
    return folder
