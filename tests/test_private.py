"""A marked token, path, host, account, caption and picture are sought in every byte written."""

import base64
import io
import itertools
import re
import tarfile

import numpy as np
import pytest
from PIL import Image
from trainers import BIN, ENV, TRAINERS, picture_folder, run, snapshot

PATH, HOST, ACCOUNT, CAPTION, TOKEN = (
    f"marked{name}" for name in ("path", "host", "account", "caption", "token")
)
# More colours than a tiny model can learn, in blocks that survive resizing.
COLOURS = np.random.default_rng(0).integers(20, 236, size=(4, 4, 3), dtype=np.uint8)


def shows_the_picture(png):
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int).reshape(-1, 3)
    colours, counts = np.unique(pixels, axis=0, return_counts=True)
    is_near = np.abs(colours[:, None] - COLOURS.reshape(-1, 3)).max(2) <= 2
    return (counts @ is_near >= 16).sum() >= 14


def marks_in(content):
    """Also in the PNGs within it, plain or in base64."""
    parts = [content, *map(base64.b64decode, re.findall(rb"base64,([\w+/=]+)", content))]
    pngs = [png for p in parts for png in re.findall(rb"(?s)\x89PNG\r\n.*?IEND\xaeB`\x82", p)]
    words = (PATH, HOST, ACCOUNT, CAPTION, TOKEN)
    found = {word for word, part in itertools.product(words, parts) if word.encode() in part}
    return found | {"picture" for png in pngs if shows_the_picture(png)}


def marked_files(folder, *patterns):
    files = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    found = {str(path.relative_to(folder)): marks_in(path.read_bytes()) for path in files}
    assert found, patterns
    return {name: marks for name, marks in found.items() if marks}


@pytest.fixture
def home(tmp_path, monkeypatch):
    photos = tmp_path / PATH / "photos"
    for number in range(12):
        (folder := photos / ("cats", "dogs")[number % 2]).mkdir(parents=True, exist_ok=True)
        blocks = Image.fromarray(np.roll(COLOURS, divmod(number, 4), (0, 1)))
        blocks.resize((64, 64), Image.Resampling.NEAREST).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"{CAPTION} {number}")
    (photos / "cats" / "broken.png").write_text("<html>")
    (photos / "cats" / "broken.txt").write_text("lost")
    monkeypatch.chdir(photos.parent)
    monkeypatch.setattr("socket.gethostname", lambda: HOST)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    return photos.parent


def training(trainer, home, *flags):
    usual = ["--preset", "demo", "--data", home / "photos", "--max-steps", 2, "--sample-every", 2]
    usual += ["--wandb-entity", ACCOUNT, "--master-address", HOST]  # one process contacts no one
    usual += ["--source.max-bad-share", 0.2]  # one picture of the thirteen is broken
    return trainer.training(home / "run", *usual, *flags)


def test_what_people_pass_on_holds_nothing_private(trainer, home, call):
    flags = ["--val-share", 0.3] * ("validation" in trainer.declared)
    flags += trainer.flags("with_captions")
    call(training(trainer, home, "--tensorboard", *flags, "--wandb-project", "p"))
    if "eval" in trainer.verbs:
        scoring = [*trainer.flags("eval"), *trainer.flags("eval_on_files"), "--num", 4]
        call(trainer.command("eval", home / "run", *scoring))
    has_original = "original-format" in trainer.declared and not trainer.flags("with_captions")
    for kind in ["safetensors", *["original"] * has_original]:
        export = ["--format", kind, "--out", home / "out" / kind, *trainer.flags("allow_loss")]
        call(trainer.command("export", home / "run", *export))
    call(["gencore", "report", home / "run", "--out", home / "out" / "page.html"])

    assert marked_files(home, "run/config.yaml")["run/config.yaml"] >= {PATH, HOST, ACCOUNT}
    assert marked_files(home, "run/tensorboard/*") == {}
    # wandb's debug logs stay on the disk, and it must know the account to which it sends.
    sent = marked_files(home, "run/wandb/offline-*/*.wandb", "run/wandb/offline-*/files/**/*")
    assert set().union(*sent.values()) == {ACCOUNT}, sent
    assert marked_files(home, "out/**/*", "run/*.safetensors", "run/report.html") == {}


def test_the_flag_shares_the_sheets_that_are_otherwise_only_files(trainer, home, call):
    call(training(trainer, home, "--share-data", *trainer.flags("with_captions")))
    sheets = set().union(*marked_files(home, "run/samples/*").values())
    assert sheets == set(
        trainer.contract.get("previews_show", "").replace("caption", CAPTION).split()
    )
    assert marks_in((home / "run" / "report.html").read_bytes()) == sheets


def test_no_file_holds_a_token(trainer, home, call):
    with tarfile.open(home / "0.tar", "w") as shard:
        for path in sorted((home / "photos").rglob("*.*")):
            shard.add(path, path.name)
            if path.suffix == ".txt":
                path.write_text("1")
                shard.add(path, f"{path.stem}.cls")
    flags = ["--data", f"pipe:KEY={TOKEN} cat 0.tar", *trainer.flags("stream")]
    for steps in (2, 4):
        said = call(training(trainer, home, *flags, "--max-steps", steps)).err
    assert "after step 2" in said and TOKEN not in said
    call(trainer.command("export", home / "run", "--out", f"{home}/out/"))
    assert [name for name, held in snapshot(home).items() if TOKEN.encode() in held] == []


def test_inspect_shows_any_caption_in_an_ascii_terminal(tmp_path):
    photos = picture_folder(tmp_path / "photos", 2)
    (photos / "cats").rename(photos / "chats é")
    (photos / "dogs" / "1.txt").write_text("un café 猫", encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [BIN / "gencore", "inspect", photos, "--dump", tmp_path / "dump"]
    assert "2 images" in run(command, env=ENV | ascii_only).stdout
    captions = {path.read_text("utf-8").strip() for path in tmp_path.glob("dump/**/*.txt")}
    assert "un café 猫" in captions


@pytest.mark.projects("vqvae-hpu", "mdt-latent")
def test_no_librarys_warning_reaches_the_user(call, tmp_path):
    vqvae, mdt = (next(t for t in TRAINERS if t.name == n) for n in ("vqvae-hpu", "mdt-latent"))
    call(vqvae.training(tmp_path / "first", "--continuous", "--max-steps", 1))
    latents = ["--codec", tmp_path / "kl", "--image-size", 16, "--model.patch-size", 2]
    for command in (
        vqvae.command(
            "export", tmp_path / "first", "--format", "diffusers", "--out", tmp_path / "kl"
        ),
        mdt.training(tmp_path / "second", *latents, "--max-steps", 1),
    ):
        said = run(command).stderr  # in a process of its own, since a library warns only once
        assert not re.search(r"Warning:|accelerate|[Dd]eprecat", said), said
