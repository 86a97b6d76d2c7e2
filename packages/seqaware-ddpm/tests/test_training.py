"""Settings, optimizers, the average, and the original's layouts of data."""

import json
import shutil
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image

from gencore import UserError
from gencore.data import DataOptions, ImageTransform
from gencore.pictures import grid
from gencore.runs.checkpoints.format import read_part
from gencore.settings import parse_training
from seqaware_ddpm import Config, load
from seqaware_ddpm.data.images import open_images


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def live_weights(folder, step):
    return read_part(folder / "checkpoints" / f"step-{step:08d}", "model")


def pixels(path, size, **options):
    source, rng = open_images(str(path), DataOptions(**options), size), np.random.default_rng(0)
    return [
        ImageTransform(size, resample="bilinear")(sample, rng)["image"].transpose(1, 2, 0)
        for sample in source
    ]


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).numpy()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--diffusion.beta-schedule cosine", "sigmoid"),
        ("--num_consecutive_steps 5000", "number of timesteps"),
        ("--num_consecutive_steps 0", "`lamda` to 0"),
        ("--image-size 30x", "such as 128x96"),
        ("--model.num-groups 5", "multiple of `num_groups`"),
        ("--pixels.logit-transform", "exclude"),
        ("--optim.amsgrad", "variant of Adam"),
        ("--config cifar100", "celebahq"),
        ("--dataset LSUN", "category"),
        ("--data.channels 1 --model.in_channels 3", "must be equal"),
        ("--sampling.sample-type generalized --sampling.eta 5", "eta"),
        ("--evaluation.every 5 --evaluation.features demo --evaluation.reference a.npz", "a.npz"),
    ],
)
def test_bad_settings_are_refused_before_training(command, flags, message):
    assert message in command("train", flags, status=2).err
    assert not Path("runs/seqaware-ddpm").exists()


def test_the_last_way_of_giving_the_length_wins():
    assert parse_training(Config, ["--config", "afhq", "--max-steps", "7"]).epochs is None
    assert parse_training(Config, ["--data", "x", "--epochs", "3"]).epochs == 3


def test_epochs_drop_the_short_batch_and_extend(train, photos):
    flags = f"--preset demo --data {photos} --global-batch-size 8 --epochs"
    assert len(metrics(train(f"{flags} 1"))) == 2
    assert len(metrics(train(f"{flags} 3"))) == 6


def test_fewer_images_than_a_batch_are_repeated(train, photos, capsys):
    folder = train(f"--preset demo --data {photos} --source.max-samples 3 --epochs 2")
    assert len(metrics(folder)) == 2 and "only 3 images" in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", ["Adam --optim.amsgrad", "AdamW", "RMSProp", "SGD", "Muon"])
def test_each_optimizer_resumes_exactly(train, optimizer):
    flags = f"--optim.optimizer {optimizer} --pixels.uniform-dequantization --max-steps"
    steady, first = train(f"{flags} 3 --run-dir a"), load(train(f"{flags} 1 --run-dir b"))
    resumed = load(train(f"{flags} 3 --run-dir b"))
    torch.testing.assert_close(resumed.state_dict(), load(steady).state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.conv_in.weight, resumed.conv_in.weight)


def test_the_average_starts_at_the_first_update(train):
    folder = train("--max-steps 2 --save-every 1 --ema-rate 0.75 --no-ema-warmup")
    first, second = live_weights(folder, 1), live_weights(folder, 2)
    expected = {name: first[name].lerp(second[name], 0.25) for name in first}
    torch.testing.assert_close(dict(load(folder).state_dict()), expected, rtol=0, atol=1e-7)
    folder = train("--max-steps 3 --no-ema --run-dir live")
    assert torch.equal(load(folder).conv_in.weight, live_weights(folder, 3)["conv_in.weight"])


def test_the_sequence_term_is_logged_only_when_it_is_computed(train, run_dir):
    assert metrics(run_dir)[0]["sa"] > 0
    assert "sa" not in metrics(train("--max-steps 1 --lamda 0"))[0]


def test_gradients_are_clipped(train):
    flags = "--optim.optimizer SGD --optim.warmup-steps 0 --max-steps 1 --optim.grad-clip 0.5"
    start, moved = (load(train(f"{flags} --optim.lr {lr} --run-dir {lr}")) for lr in (0, 1))
    before, after = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (start, moved))
    assert (after - before).norm().item() == pytest.approx(0.5, rel=1e-3)


def test_grey_images_with_scores_in_the_loop(train, photos):
    flags = f"--preset demo --data {photos} --model.channels 1 --diffusion.beta-schedule jsd"
    flags += " --diffusion.num-diffusion-timesteps 3 --evaluation.features demo"
    flags += " --sampling.sample-type ddpm_noisy"
    folder = train(f"{flags} --max-steps 3 --evaluation.every 2 --sample-every 3")
    assert [row["step"] for row in metrics(folder) if row.get("fd_demo")] == [2, 3]
    assert load(folder).sample([0]).shape == (1, 1, 15, 18)


def test_fine_tuning_lowers_the_rate_unless_one_is_given():
    assert Config.create(init_from="a").lr == 1e-4
    assert Config.create(init_from="a", optim={"lr": 0.5}).lr == 0.5
    assert Config.create(init_from="a", preset="original").lr == 2e-4


def test_fine_tuning_obeys_another_image_size_and_refuses_another_width(train, run_dir):
    with pytest.raises(UserError, match=r"`model\.ch` 8, not 16"):
        train(f"--init-from {run_dir} --model.ch 16")
    first = train("--model.attn-resolutions 8 --max-steps 1 --run-dir first")
    for steps in (1, 2):  # the second resumes
        flags = f"--init-from {first} --image-size 32 --model.dropout 0.5 --lr 0"
        tuned = load(train(f"{flags} --max-steps {steps}"))
    assert (tuned.design.model.dropout, tuned.design.model.attn_resolutions) == (0.5, (16,))
    torch.testing.assert_close(tuned.state_dict(), load(first).state_dict(), rtol=0, atol=0)
    assert tuned.generate().shape == (1, 3, 32, 32)


def test_celeba_is_cropped_and_partitioned(tmp_path):
    folder = tmp_path / "celeba" / "celeba"
    (folder / "img_align_celeba").mkdir(parents=True)
    images = noise(3, 218, 178, 3)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / "img_align_celeba" / f"{index}.png")
    with pytest.raises(UserError, match="list_eval_partition"):
        pixels(folder, 64)
    (folder / "list_eval_partition.txt").write_bytes(b"0.png 0\r\n1.png 2\r\n2.png 0\r\n\r\n")
    faces = [Image.fromarray(image[57:185, 25:153]) for image in images]
    faces = [face.resize((64, 64), Image.Resampling.BILINEAR) for face in faces]
    assert np.array_equal(pixels(folder, 64), [faces[0], faces[2]])
    assert np.array_equal(pixels(folder, 64, split="test"), [faces[1]])


def test_both_kinds_of_lmdb(tmp_path, train):
    folder, images = tmp_path / "exp/datasets/celebahq-lmdb/train.lmdb", noise(2, 16, 16, 3)
    folder.mkdir(parents=True)
    Image.fromarray(images[1]).save("file.png")
    with lmdb.open(str(folder)) as database, database.begin(write=True) as writer:
        writer.put(b"0", images[0].tobytes())
        writer.put(b"\xff1", Path("file.png").read_bytes())
    assert np.array_equal(pixels(folder, 16), images)
    shutil.copytree(folder, "exp/datasets/lsun/tower_train_lmdb")
    assert len(metrics(train("--dataset LSUN --category tower --max-steps 2 --workers 1"))) == 2


def test_afhq_is_every_file_one_folder_down(train, photos):
    for part in ("00000", "00001"):
        shutil.copytree(photos, photos.parent / "afhq" / part)
    assert len(metrics(train("--dataset AFHQ --global-batch-size 20 --epochs 1"))) == 2


@pytest.mark.parametrize(("width", "count"), [(8, 64), (128, 16)])
def test_a_network_that_is_large_for_a_cpu_gets_a_smaller_preview(train, photos, width, count):
    flags = f"--preset small --data {photos} --image-size 8 --model.ch {width} --max-steps 1"
    folder = train(f"{flags} --sample-every 1 --sampling.timesteps 1")
    (preview,) = folder.glob("samples/*.png")
    assert Image.open(preview).size == grid(torch.zeros(count, 3, 8, 8)).size
