"""A trained model serves others: from Python, as a folder of samples, by its card, as ONNX."""

import errno
import importlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from trainers import TRAINERS, picture_folder, snapshot

from gencore import UserError
from gencore.data import open_source

BY_NAME = {trainer.name: trainer for trainer in TRAINERS}


@pytest.fixture
def model(trainer, finished):
    return importlib.import_module(trainer.module).load(finished)


@pytest.fixture
def conditions(trainer):
    """As arguments of `generate`, and as flags."""
    listed = json.loads(trainer.contract["generate"])
    flag = trainer.flags("edit")[:1]
    return listed, [word for one in (listed or [[]])[0] for word in (*flag, one)]


def pixels(path):
    return torch.tensor(np.asarray(Image.open(path).convert("RGB"))).permute(2, 0, 1)


def test_drawing_edits_in_python_as_the_command_does(
    trainer, finished, model, conditions, call, tmp_path
):
    listed, flags = conditions
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype="u1"))
    mask = Image.fromarray(np.arange(1200).reshape(30, 40) > 600)
    picture.save(tmp_path / "in.png"), mask.save(tmp_path / "mask.png")
    edit = ["--init-image", tmp_path / "in.png", "--mask", tmp_path / "mask.png", "--strength", 0.5]
    call(trainer.command("sample", finished, *flags, *edit, "--out", tmp_path / "out"))
    written = [np.asarray(Image.open(path)) for path in sorted(tmp_path.glob("out/*.png"))]
    for image, white in ((picture, mask), (tmp_path / "in.png", str(tmp_path / "mask.png"))):
        drawn = model.generate(*listed, init_image=image, mask=white, strength=0.5, pil=True)
        assert all(isinstance(one, Image.Image) for one in drawn)
        assert np.array_equal(drawn, written) and drawn[0].size == (40, 30)


def test_drawing_takes_noise_and_shows_each_step(trainer, model, conditions):
    listed, seen = conditions[0], []
    usual = model.generate(*listed, steps=4, callback=lambda *pair: seen.append(pair))
    assert torch.equal(usual, model.generate(*listed, steps=4))
    assert [step for step, _ in seen] == [0, 1, 2, 3]
    assert torch.equal(seen[-1][1], usual) and not torch.equal(seen[0][1], usual)

    generator = torch.Generator().manual_seed(0)
    if hasattr(model, "tokenizer"):  # its noise is tokens, and its later draws follow the seed
        noises, other_seed = torch.randint(8, (2, len(usual), 4, 4), generator=generator), 0
    else:  # with a row for each step, nothing is left to the seed
        noises, other_seed = torch.randn(2, len(usual), 5, *usual.shape[1:], generator=generator), 9
    first, again, second = (
        model.generate(*listed, steps=4, noise=noise, seed=seed)
        for noise, seed in ((noises[0], 0), (noises[0], other_seed), (noises[1], 0))
    )
    assert torch.equal(first, again) and not torch.equal(first, second)
    with pytest.raises(UserError, match="`noise` must"):
        model.generate(*listed, noise=torch.zeros(len(usual), 3, 5, 5))


def test_drawing_a_folder_makes_a_dataset_that_traces_each_picture(
    trainer, finished, model, conditions, call, tmp_path
):
    listed, flags = conditions
    for seeds in ("3,9", "20-21"):  # the second adds to the list, or replaces equal names
        command = trainer.command("sample", finished, *flags, "--seeds", seeds, "--steps", 3)
        call([*command, "--out", tmp_path])
    text = (tmp_path / "metadata.jsonl").read_text()
    rows = [json.loads(line) for line in text.splitlines()]
    assert [row["file_name"] for row in rows] == sorted(p.name for p in tmp_path.glob("*.png"))
    assert str(finished.parent) not in text and len(source := open_source(str(tmp_path))) == len(
        rows
    )
    for index, row in enumerate(rows):
        asked = [row.get("prompt", row.get("label"))] if listed else []
        steps = row["settings"].get("steps", row["settings"].get("timesteps"))
        again = model.generate(*asked, seed=row["seed"], steps=steps)[0]
        assert (again.int() - pixels(tmp_path / row["file_name"])).abs().max() <= 1
        assert not asked or asked[0] in source[index].captions


def test_drawing_a_walk_passes_its_stops_and_loops(
    trainer, finished, model, conditions, call, tmp_path
):
    listed, flags = conditions
    command = trainer.command("sample", finished, *flags, "--seeds", "5,2", "--frames", 16)
    for out in ("frames", "walk.webp", "walk.gif") * 2:
        call([*command, "--out", tmp_path / out])
    frames = torch.stack([pixels(path) for path in sorted(tmp_path.glob("frames/*.png"))]).int()
    stops = model.generate(*listed, seed=[5, 2])
    assert len(frames) == 16 and (frames[[0, 8]] - stops).abs().max() <= 1
    changes = (
        (frames - frames.roll(1, 0)).abs().float().mean((1, 2, 3))
    )  # the last leads to the first
    assert changes.max() < 0.6 * (frames[0] - frames[8]).abs().float().mean()
    distinct = frames.unique_consecutive(dim=0).permute(0, 2, 3, 1)
    with Image.open(tmp_path / "walk.webp") as webp, Image.open(tmp_path / "walk.gif") as gif:
        assert np.array_equal(
            [one.convert("RGB") for one in ImageSequence.Iterator(webp)], distinct
        )
        assert gif.info["loop"] == webp.info["loop"] == 0 and gif.n_frames == len(distinct)


def test_too_many_samples_are_refused_by_name(trainer, finished, call, tmp_path):
    command = trainer.command(trainer.sampler, finished, "--out", tmp_path, "--num", 10**9)
    assert "num" in call(command, status=2).err


def test_a_full_disk_is_named(trainer, finished, call, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    command = trainer.command(
        trainer.sampler, finished, "--out", tmp_path, *trainer.flags("sample")
    )
    assert f"{tmp_path}: No space left" in call(command, status=1).err


def python_in(card, number=1):
    return card.split("```python\n")[number].split("```")[0]


def test_the_cards_example_runs(trainer, finished, call, tmp_path, monkeypatch):
    run, scores = shutil.copytree(finished, tmp_path / "run"), {}
    if "eval" in trainer.verbs:
        scores = json.loads(call(trainer.command("eval", run, *trainer.flags("eval"))).out)
    call(trainer.command("export", run, "--out", f"{tmp_path}/out/"))
    monkeypatch.chdir(tmp_path / "out")
    card, names = (tmp_path / "out/README.md").read_text(), {}
    assert f"pip install packages/{trainer.name}\n" in card
    assert not scores or f"oracle_accuracy: {scores['oracle_accuracy']}" in card.split("-eval`")[1]
    exec(python_in(card), names)
    if "sample.png" in card:
        assert Image.open("sample.png").size == (16, 16) and "](samples.png)" in card
        assert Image.open("samples.png").width > 4 * 64
    else:
        assert len(names.get("embeddings", names.get("samples"))) == 4


def test_no_export_holds_a_place_and_eval_finds_the_data_through_the_run(trainer, call, tmp_path):
    data, run = picture_folder(tmp_path / "PRIVATE" / "photos", 12), tmp_path / "PRIVATE" / "run"
    flags = ["--preset", "demo", "--data", data, "--max-steps", 2, "--wandb-entity", "PRIVATE"]
    call(trainer.training(run, *flags, "--image-size", 16))  # the originals take only squares
    call(trainer.command("export", run, "--out", f"{tmp_path}/out/"))
    if "original-format" in trainer.declared:
        other = ["--format", "original", *trainer.flags("allow_loss")]
        call(trainer.command("export", run, "--out", tmp_path / "out/x.pt", *other))
    written = snapshot(tmp_path / "out") | {"run": (run / "model.safetensors").read_bytes()}
    assert [name for name, content in written.items() if b"PRIVATE" in content] == []
    if "eval" in trainer.verbs:
        flags = [*trainer.flags("eval"), *trainer.flags("eval_on_files")]
        for model in (run, run / "model.safetensors"):
            assert str(data) in call(trainer.command("eval", model, *flags)).out
        assert "--data" in call(trainer.command("eval", tmp_path / "out", *flags), status=2).err


def test_drawing_copies_stops_an_export(trainer, model, call, tmp_path, monkeypatch):
    data, run = tmp_path / "photos", tmp_path / "run"
    data.mkdir()
    for index, coarse in enumerate(np.random.default_rng(0).integers(256, size=(8, 4, 4, 3))):
        Image.fromarray(coarse.astype("u1")).resize((16, 16)).save(data / f"{index}.png")
    call(trainer.training(run, "--preset", "demo", "--data", data, "--max-steps", 1))
    honest, command = type(model).generate, trainer.command("export", run, "--out", tmp_path / "x")

    def copying(count):
        def generate(*arguments, **options):
            images = honest(*arguments, **options)
            images[:count] = pixels(data / "3.png")
            return images

        monkeypatch.setattr(type(model), "generate", generate)

    copying(6)
    assert "6% of this model's samples are copies" in call(command, status=2).err
    assert not list(tmp_path.glob("x*"))
    call([*command, "--allow-copies"])
    copying(5)
    assert "Checking samples for copies" in call(command).err


GRAPHS = {
    "mdt-latent demo": "--eval.num-steps 6",
    "mdt-latent modern": "--preset modern --data DATA --image-size 16 --eval.num-steps 15",
    "mdt-latent prompts": "--preset small --data DATA --image-size 16 --condition caption "
    "--text-encoder demo --eval.num-steps 5",
    "mdt-latent latents": "--preset small --data DATA --image-size 16 --condition none "
    "--mode masked --codec VAE --model.patch-size 2 --eval.num-steps 5",
    "seqaware-ddpm demo": "--sampling.timesteps 6",
    "seqaware-ddpm modern": "--preset modern --data DATA --image-size 16 --model.num-groups 4 "
    "--sampling.timesteps 11",
    "seqaware-ddpm original": "--preset original --data DATA --image-size 16 --warmup-steps 0 "
    "--model.attn-resolutions 8 --sampling.timesteps 50 --evaluation.every 0",
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.projects(case.split()[0])) for case in GRAPHS]
)
def test_an_onnx_graph_gives_generates_pictures(case, call, tmp_path, monkeypatch):
    trainer, flags = BY_NAME[case.split()[0]], GRAPHS[case].split()
    places = {"DATA": picture_folder(tmp_path / "photos", 12), "VAE": tmp_path / "vae"}
    if "VAE" in flags:
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "block_out_channels": [8, 8]}
        blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 2, "norm_num_groups": 2}
        importlib.import_module("diffusers").AutoencoderKL(**blocks).save_pretrained(places["VAE"])
        monkeypatch.setattr("gencore.commands.onnx_graph._MOST_BYTES_IN_ONE_FILE", 0)
    run = tmp_path / "run"
    call(trainer.training(run, "--max-steps", 20, *(places.get(flag, flag) for flag in flags)))
    export = trainer.command("export", run, "--format", "onnx", "--out", tmp_path / "out/x.onnx")
    for _ in range(2 if case == "seqaware-ddpm demo" else 1):  # a graph of ours may be replaced
        call([*export, "--allow-copies"])
    monkeypatch.chdir(tmp_path / "out")
    card, asked = (tmp_path / "out/x.onnx.md").read_text(), []
    assert (
        str(tmp_path) not in card and b"site-packages" not in (tmp_path / "out/x.onnx").read_bytes()
    )
    assert ("TREAD" in card or "MaskDiT" in card) == (
        case in list(GRAPHS)[:4] and "modern" not in case
    )
    if "vectors.npy" in card:
        exec(python_in(card, 2), {})
        asked = [["a pier at dusk"] * 4]
    asked = [[0] * 4] if '"labels"' in card else asked

    ours = ["torch", "gencore", *(one.module for one in TRAINERS)]
    hiding = f"import sys; sys.modules.update(dict.fromkeys({ours}))\n"
    keeping = '\nnp.save("noise.npy", inputs["noise"])'
    keeping += '\nnp.save("one.npy", session.run(None, {k: v[:1] for k, v in inputs.items()})[0])'
    assert (tmp_path / "out/x.onnx.data").exists() == ("VAE" in flags)
    assert len(python_in(card).splitlines()) <= 10
    subprocess.run([sys.executable, "-c", hiding + python_in(card) + keeping], check=True)
    model = importlib.import_module(trainer.module).load(run)
    expected = model.generate(*asked, noise=torch.from_numpy(np.load("noise.npy"))).numpy()
    images = np.load("images.npy")
    channels = 1 if "DATA" in flags and "original" not in flags else 3  # those pictures are grey
    assert (images.dtype, images.shape) == (np.uint8, (4, channels, 16, 16))
    assert (
        np.abs(images.astype(int) - expected).max()
        <= 2
        < np.abs(np.diff(expected.astype(int), axis=0)).max()
    )
    assert np.abs(np.load("one.npy").astype(int) - expected[:1]).max() <= 2
