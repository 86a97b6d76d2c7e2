from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gencore.processes import World
from gencore.runs import SavedModel, read_model
from gencore.runs.models.best import Best
from gencore.settings import RunConfig


def test_the_best_model_goes_back_with_a_resume(tmp_path):
    def best_step():
        return read_model(tmp_path / "best.safetensors", "toy").step

    def job(done, values):
        with ThreadPoolExecutor(1) as writer:
            best = Best(tmp_path, RunConfig(best_by="psnr"), World(), None, writer)
            best.go_back_to(done)
            for step, value in enumerate(values, start=done + 1):
                model = SavedModel("toy", {"w": weight}, {}, step=step)
                best.consider(step, value, lambda _, model=model: model, is_last=False)
                weight.add_(1)  # training goes on while the file is written
                if step == 3:
                    writer.submit((tmp_path / "checkpoints/step-3").mkdir, parents=True)
        return best

    weight = torch.ones(1)
    job(0, [20.0, 22.0, 21.0, 23.0, 24.0])
    assert best_step() == 5 and len(list(tmp_path.glob(".best/*"))) == 2
    assert read_model(tmp_path / "best.safetensors", "toy").tensors["w"] == 5
    assert (tmp_path / "best.safetensors").stat().st_nlink == 2  # written once
    job(3, [21.5])
    assert best_step() == 2
    best = job(3, [22.5])
    assert best_step() == 4
    best.go_back_to(0)
    assert not (tmp_path / "best.safetensors").exists()


@pytest.mark.parametrize(
    ("score", "step"), [("codebook_perplexity", 2), ("codebook_usage", 2), ("perplexity", 1)]
)
def test_a_codebook_is_best_when_it_is_used_most(tmp_path, score, step):
    with ThreadPoolExecutor(1) as writer:
        best = Best(tmp_path, RunConfig(best_by=score), World(), None, writer)
        for at in (1, 2):
            best.consider(at, at / 4, lambda n: SavedModel("toy", {}, {}, step=n), is_last=False)
    assert read_model(tmp_path / "best.safetensors", "toy").step == step
