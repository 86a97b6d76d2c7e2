"""`train(config, data=dataset)`, also in a notebook."""

import importlib
import random
import shutil

import pytest
import torch
import yaml
from PIL import Image
from store import sampling
from trainers import ENV, checkpoint_steps, metrics, same_bits, weights

from gencore import UserError
from gencore.settings import parse_training


class Noisy(torch.utils.data.Dataset):
    """With augmentation from the global generators, as torchvision's transforms have."""

    classes = ("night", "dawn", "dusk", "day")

    def __len__(self):
        return 10

    def __getitem__(self, index):
        image = 0.15 * (index % 4) + 0.4 * torch.rand(3, 20, 24) + 0.1 * random.random()
        return image, index % 4


def config_of(trainer, run_dir, *flags):
    package = importlib.import_module(trainer.module)
    argv = trainer.training_flags(run_dir, "--max-steps", 4, *flags)
    return package, parse_training(package.Config, list(map(str, argv)))


def test_a_dataset_trains_resumes_exactly_and_is_not_needed_to_sample(trainer, call, tmp_path):
    run_dir = tmp_path / "run"
    package, config = config_of(trainer, run_dir)
    assert package.train(config, data=Noisy()) == run_dir
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["preset"] == "demo"
    steady = weights(run_dir)
    shutil.rmtree(run_dir / "checkpoints" / "step-00000004")
    (run_dir / "model.safetensors").unlink()
    torch.manual_seed(5), random.seed(5)
    package.train(config, Noisy())
    assert same_bits(weights(run_dir), steady)

    with pytest.raises(UserError, match="other samples"):
        package.train(config, torch.utils.data.Subset(Noisy(), range(8)))
    with pytest.raises(UserError, match="data was"):
        package.train(config)
    Image.new("RGB", (20, 20), "red").save(tmp_path / "a.png")
    picture = ["--data", tmp_path / "a.png"] * (trainer.sampler == "reconstruct")
    call(sampling(trainer, run_dir, tmp_path / "samples", *picture))
    assert any((tmp_path / "samples").iterdir())


@pytest.mark.projects("seqaware-ddpm")
def test_a_notebook_shows_a_bar_saves_on_an_interrupt_and_trains_again_on_two_ranks(tmp_path):
    manager = pytest.importorskip("jupyter_client").KernelManager(
        transport="ipc", ip=str(tmp_path / "k")
    )
    manager.start_kernel(env=ENV, cwd=tmp_path)
    client, shown = manager.client(), []

    def watch(message):
        content = message["content"]
        shown.append(content.get("text") or content.get("evalue", ""))
        if "loss" in shown[-1] and "interrupted" not in shown:
            shown.append("interrupted")
            manager.interrupt_kernel()

    def cell(code):
        return client.execute_interactive(code, output_hook=watch, timeout=300)["content"]["status"]

    try:
        client.start_channels()
        client.wait_for_ready(120)
        status = cell("""
import seqaware_ddpm, torch
class Mine(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return {"image": torch.rand(3, 16, 16)}
def train(**more):
    tiny = {"model.ch": 8, "model.num_groups": 2, "log_every": 2, "sample_every": 0}
    seqaware_ddpm.train(seqaware_ddpm.Config.create(run_dir="run", **tiny, **more), data=Mine())
train(max_steps=100_000)
""")
        step, text = checkpoint_steps(tmp_path / "run")[-1], "".join(shown)
        assert status == "error" and f"saved at step {step}" in text
        assert "\r" in text and "%|" in text and "step 2/" not in text
        assert cell(f"train(max_steps={step + 2}, nproc=2)") == "ok", shown
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert metrics(tmp_path / "run")[-1]["step"] == step + 2
