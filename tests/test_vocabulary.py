"""One thing has one name in every package: in flags, in scores and in Python."""

import importlib
import json

import pytest
import torch
import yaml
from store import sampling
from trainers import STEPS, flattened, metrics, picture_folder, same_bits, snapshot, weights

TRAINING = {"lr": 0.0123, "image-size": 64, "warmup-steps": 17, "max-grad-norm": 0.25}
TRAINING |= {"ema-decay": 0.75, "epochs": 3}


def test_the_shared_training_names_are_printed_and_read_back(trainer, call, tmp_path):
    flags = [word for name, value in TRAINING.items() for word in (f"--{name}", value)]
    text = call(trainer.command("train", *flags, "--print-config")).out
    printed = yaml.safe_load(text)
    assert {name: printed[name.replace("-", "_")] for name in TRAINING} == TRAINING
    (tmp_path / "shared.yaml").write_text(json.dumps(TRAINING))
    command = trainer.command("train", "--config", tmp_path / "shared.yaml", "--print-config")
    assert call(command).out == text


def test_the_shared_training_names_take_effect(trainer, call, tmp_path):
    def trained(name, *flags):
        usual = ["--max-steps", 8, "--save-every", 8, "--lr", 0.01, "--warmup-steps", 2]
        call(trainer.training(tmp_path / name, *usual, "--ema-decay", 0.01, *flags))
        return weights(tmp_path / name), [row["lr"] for row in metrics(tmp_path / name)]

    usual, rates = trained("usual")
    assert max(rates) == pytest.approx(0.01, rel=0.1)
    assert trained("warmup", "--warmup-steps", 6)[1][2] < rates[2]
    assert not same_bits(trained("clipped", "--max-grad-norm", 1e-9)[0], usual)
    averaged, same_rates = trained("averaged", "--ema-decay", 0.1)
    assert same_rates == rates and not same_bits(averaged, usual)


def test_epochs_set_the_length(trainer, call, tmp_path):
    data = ["--preset", "demo", "--data", picture_folder(tmp_path / "data", 12)]
    call(trainer.training(tmp_path / "run", *data, "--epochs", 2))
    assert len(metrics(tmp_path / "run")) == 2 * 12 // 4


def test_a_typed_size_is_obeyed_or_refused_beside_init_from(trainer, finished, call, tmp_path):
    flag, *values = trainer.flags("other_model")
    key = flag.removeprefix("--").replace("-", "_")
    start = ["--init-from", finished, "--max-steps", 1]
    assert key in call(trainer.training(tmp_path / "run", *start, flag, *values), status=2).err
    # The default counts as typed too, though the model has another size.
    default = flattened(yaml.safe_load(call(trainer.command("train", "--print-config")).out))[key]
    assert key in call(trainer.training(tmp_path / "run", *start, flag, default), status=2).err


def test_the_shared_sampling_flags_take_effect(trainer, finished, call, tmp_path):
    def sampled(*flags):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        call(sampling(trainer, finished, folder, *flags))
        return snapshot(folder)

    usual = sampled()
    assert sampled() == usual
    for flag, value in {"--num": 3, "--steps": 3, "--guidance": 7, "--seed": 5}.items():
        if flag not in trainer.flags("lacks"):
            assert sampled(flag, value) != usual, flag


def test_eval_takes_the_shared_flags_and_says_what_it_scored(trainer, finished, call):
    shared = {"--num": 6, "--steps": 2, "--guidance": 2, "--seed": 3}
    flags = [
        w for flag in shared if flag not in trainer.flags("lacks") for w in (flag, shared[flag])
    ]
    scores = json.loads(call(trainer.command("eval", finished, *flags)).out)
    assert (scores["model"], scores["step"], scores["sample_count"]) == (str(finished), STEPS, 6)


def test_python_users_generate(trainer, finished):
    model = importlib.import_module(trainer.module).load(finished)
    conditions = json.loads(trainer.contract["generate"])
    options = {"num": 3, "steps": 2, "seed": 1}
    options |= {} if "--guidance" in trainer.flags("lacks") else {"guidance": 2.0}
    samples = model.generate(*conditions, **options)
    assert len(samples) == 3 * (len(conditions[0]) if conditions else 1)
    if trainer.contract.get("sample_name") != "out.npy":
        assert (samples.dtype, samples.ndim, samples.shape[1]) == (torch.uint8, 4, 3)
    assert torch.equal(model.generate(*conditions, **options), samples)
    for name in options.keys() - {"num"}:
        other = options | {name: 4 * options[name]}
        assert not torch.equal(model.generate(*conditions, **other), samples), name
