"""The preset `modern` and the multistep sampler."""

import json

import pytest
import torch
from safetensors.torch import load_file

from gencore.settings import updated
from gencore.testing import assert_plain_torch
from seqaware_ddpm import Config, UNet, beta_schedule, load
from seqaware_ddpm.method.noise_schedule import alpha_bars
from seqaware_ddpm.method.objective import output_weights, sequence_losses
from seqaware_ddpm.pipeline import DDPM


def test_it_trains_with_the_sequence_term_and_exports_only_where_it_fits(train, command, photos):
    run = train(f"--preset modern --data {photos} --image-size 16 --lamda 1 --max-steps 40")
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [rows[step - 1]["lr"] / 5e-3 for step in (10, 20, 30, 40)] == pytest.approx(
        [0.5, 1, 0.525, 0.05]
    )
    assert sum(row["sa"] for row in rows[-10:]) < sum(row["sa"] for row in rows[:10])
    assert load(run).generate(num=2).shape == (2, 3, 16, 16)
    for kind in ("original", "diffusers"):
        assert "patch_size" in command("export", f"{run} --out a --format {kind}", status=2).err
    assert "--sampler" in command("sample", f"{run} --out a --skip-type quad", status=2).err


def test_patches_keep_the_network_plain():
    model = UNet(8, 3, 3, 8, [1, 2], 1, [2], 0, num_groups=2, patch_size=2)
    assert "down.1.attn.0.q.weight" in model.state_dict()
    assert_plain_torch(model, torch.randn(2, 3, 8, 8), torch.tensor([0, 7]))


@pytest.mark.parametrize("kind", ["epsilon", "sample", "v_prediction"])
def test_the_loss_on_the_output_is_the_error_of_that_output(kind):
    model = DDPM(Config.create(diffusion={"prediction_type": kind}).design())
    (x0, noise, output), t = torch.randn(3, 2, 3, 4, 4), torch.tensor([1, 9])
    alphas_cumprod = alpha_bars(model.betas)
    alpha_bar = alphas_cumprod[t][:, None, None, None]
    velocity = alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * x0
    target = {"epsilon": noise, "sample": x0, "v_prediction": velocity}[kind]
    predictor, weights = (
        model.noise_predictor(lambda *_: output),
        output_weights(alphas_cumprod, kind),
    )
    found = sequence_losses(predictor, x0, t, noise[None], alphas_cumprod, 0, weights).loss
    torch.testing.assert_close(found, (output - target).square().sum() / 2)


@pytest.mark.parametrize(("steps", "tolerance"), [(15, 0.04), (100, 0.005), (1000, 0.005)])
def test_ipndm_gives_gaussian_data_its_spread(steps, tolerance):
    model, spread = DDPM(Config.create(data="x", image_size=4).design()), 0.2
    alphas_cumprod = alpha_bars(beta_schedule("linear"))

    def exact(x, t):
        alpha_bar = alphas_cumprod[t[0]]
        return x * (1 - alpha_bar).sqrt() / (alpha_bar * spread**2 + 1 - alpha_bar)

    model.forward = exact
    noise = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(3))
    found = 2 * model.sample([3], sample_type="ipndm", timesteps=steps)[0] - 1
    torch.testing.assert_close(found, spread * noise, rtol=tolerance, atol=1e-5)


def test_each_rung_is_a_larger_network_unless_a_size_is_typed():
    config, counts = Config.create(data="x", time_budget="1h", image_size=64), []
    for rung, _ in config.ladder():
        with torch.device("meta"):
            counts.append(sum(p.numel() for p in DDPM(updated(config, rung).design()).parameters()))
    assert counts == sorted(set(counts)) and counts[0] < 2e6 < 1e8 < counts[-1]
    assert not Config.create(data="x", time_budget="1h", model={"ch": 64}).ladder()


def test_many_epochs_turn_on_augmentation_which_resumes_and_exports(train, command, photos):
    def trained(name, batch, steps):
        flags = f"--preset modern --data {photos} --image-size 8 --model.patch-size 1 --lamda 1"
        flags += f" --source.max-samples 2 --global-batch-size {batch} --optim.cooldown-share 0"
        return train(f"{flags} --val-share 0 --max-steps {steps} --run-dir {name}")

    plain = load_file(trained("few", 4, 2) / "model.safetensors")
    trained("broken", 101, 2)
    broken, steady = (trained(name, 101, 3) for name in ("broken", "steady"))
    weights = load_file(steady / "model.safetensors")
    torch.testing.assert_close(load_file(broken / "model.safetensors"), weights, rtol=0, atol=0)
    assert weights.pop("augment_proj.weight").any() and weights.keys() == plain.keys()
    assert [load(run).design.model.dropout for run in ("few", steady)] == [0, 0.1]
    for kind in ("original", "diffusers"):
        command("export", f"{steady} --out {kind} --format {kind}")
        torch.testing.assert_close(load(kind).state_dict(), weights, rtol=0, atol=0)
