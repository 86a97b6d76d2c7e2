import torch

from gencore.processes import World
from gencore.runs import SavedModel, read_model
from gencore.runs.models.best import Best
from gencore.settings import RunConfig


def test_the_best_model_goes_back_with_a_resume(tmp_path):
    def best_step():
        return read_model(tmp_path / "best.safetensors", "toy").step

    best = Best(tmp_path, RunConfig(best_by="psnr"), World(), None)
    for step, value in enumerate([20.0, 22.0, 21.0, 23.0, 24.0], start=1):
        if best.is_beaten_by(value):
            best.replace(
                SavedModel("toy", {"w": torch.ones(1)}, {}, step=step), value, min(step, 3)
            )
    assert best_step() == 5 and len(list(tmp_path.glob(".best/*"))) == 2
    best.go_back_to(3)
    assert best_step() == 2 and best.is_beaten_by(22.5) and not best.is_beaten_by(21.5)
    best.go_back_to(0)
    assert not (tmp_path / "best.safetensors").exists()
