"""Models that go to diffusers and come from it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image

from gencore import UserError
from gencore.pictures import grid
from gencore_testing import relative_error
from seqaware_ddpm import load, sample_images

CIFAR = "google/ddpm-cifar10-32"
NETWORK = {
    "sample_size": 16,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "norm_eps": 1e-6,
    "freq_shift": 1,
    "flip_sin_to_cos": False,
    "downsample_padding": 0,
    "attention_head_dim": None,
}


@torch.no_grad()
def assert_same_model(ours, pipeline):
    x, t = torch.randn(2, 3, 16, 16), torch.tensor([0, 7])
    assert relative_error(ours(x, t), pipeline.unet(x, t).sample) < 1e-5
    assert relative_error(ours.betas, pipeline.scheduler.betas) < 1e-5


@pytest.mark.parametrize("schedule", ["linear", "const"])
def test_an_export_is_a_pipeline_that_predicts_the_same_noise(train, command, schedule):
    folder = train(
        f"--max-steps 1 --model.attn-resolutions 16 --diffusion.beta-schedule {schedule}"
    )
    command("export", f"{folder} --out out --format diffusers")
    pipeline = DDPMPipeline.from_pretrained("out")
    assert_same_model(load(folder), pipeline)
    assert_same_model(load("out"), pipeline)
    assert pipeline.scheduler.config.prediction_type == "sample"
    assert pipeline(num_inference_steps=2).images[0].size == (16, 16)


@pytest.mark.parametrize("schedule", ["scaled_linear", "sigmoid", "squaredcos_cap_v2"])
def test_a_pipeline_loads_and_fine_tunes(train, schedule):
    pipeline = DDPMPipeline(UNet2DModel(**NETWORK), DDPMScheduler(50, beta_schedule=schedule))
    pipeline.save_pretrained("theirs", safe_serialization=schedule != "sigmoid")
    flags = "--init-from theirs --max-steps 1 --lr 0 --global-batch-size 4 --sample-every 0"
    assert_same_model(load(train(flags, tiny=False)), pipeline)


@pytest.mark.parametrize("kind", ["epsilon", "sample", "v_prediction"])
@torch.no_grad()
def test_each_prediction_type_samples_as_in_diffusers(kind):
    network = UNet2DModel(**NETWORK)
    scheduler = DDIMScheduler(20, 0.05, 0.2, prediction_type=kind, clip_sample=False)
    DDPMPipeline(network, scheduler).save_pretrained("theirs")
    x = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(5))
    scheduler.set_timesteps(4)
    for time in scheduler.timesteps:
        x = scheduler.step(network(x, time).sample, time, x).prev_sample
    assert relative_error(load("theirs").sample([5], timesteps=4), (x / 2 + 0.5).clamp(0, 1)) < 1e-4


def test_what_does_not_fit_is_refused_either_way(train, command, run_dir):
    network = UNet2DModel(**NETWORK | {"flip_sin_to_cos": True, "attention_head_dim": 8})
    DDPMPipeline(network, DDPMScheduler(rescale_betas_zero_snr=True)).save_pretrained("theirs")
    with pytest.raises(UserError, match=r"zero_snr.*flip_sin_to_cos.*attention_head_dim"):
        load("theirs")
    Path("theirs/unet/config.json").write_text(json.dumps({}))
    with pytest.raises(UserError, match="not a whole diffusers DDPM"):
        load("theirs")

    folder = train("--max-steps 1 --model.no-resamp-with-conv")
    assert "resamp" in command("export", f"{folder} --out a --format diffusers", status=2).err
    assert "other files" in command("export", f"{run_dir} --out . --format diffusers", status=2).err


@torch.no_grad()
def test_the_published_cifar_model_samples_as_in_diffusers_and_the_original():
    try:
        ours = load(CIFAR)
    except UserError as error:
        if "Cannot load the model" not in str(error):
            raise
        pytest.skip(str(error))
    arrays = np.load(Path(__file__).parents[1] / "checkpoints" / "ddpm-cifar10-32.npz")
    x, t = torch.tensor(arrays["x"][:1]), torch.tensor(arrays["t"][:1])
    assert relative_error(ours(x, t), arrays["output"][:1]) < 1e-4
    sampled = sample_images(ours, x, ours.betas, steps=10)
    assert relative_error(sampled, arrays["ddim_10"][:1]) < 1e-4

    network = UNet2DModel.from_pretrained(CIFAR)
    scheduler = DDIMScheduler.from_pretrained(CIFAR, clip_sample=False)
    scheduler.set_timesteps(10)
    for time in scheduler.timesteps:
        x = scheduler.step(network(x, time).sample, time, x).prev_sample
    assert (sampled - x).abs().max() < 1e-3


def test_the_card_names_diffusers_shows_samples_and_has_an_example_that_runs(
    run_dir, command, monkeypatch
):
    command("export", f"{run_dir} --out out --format diffusers")
    monkeypatch.chdir("out")
    card, names = Path("README.md").read_text(), {}
    assert card.startswith("---\nlibrary_name: diffusers\n") and "](samples.png)" in card
    assert np.array_equal(Image.open("samples.png"), grid(load(run_dir).generate(num=16)))
    exec(card.split("```python")[1].split("```")[0], names)
    assert [image.size for image in names["images"]] == [(16, 16)] * 4
