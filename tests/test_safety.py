"""No command replaces what it did not write, and no secret reaches what people share."""

import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from trainers import metrics, picture_folder, snapshot


def sampling(trainer, model, out, *flags):
    return trainer.command(trainer.sampler, model, "--out", out, *trainer.flags("sample"), *flags)


def assert_spared(call, command, path, root):
    """Refused by name, with nothing changed; then forced."""
    before = snapshot(root)
    message = call(command, status=2).err
    assert path.name in message and "--overwrite" in message
    assert snapshot(root) == before
    call([*command, "--overwrite"])
    assert path.read_bytes() != before[path.relative_to(root)]


def make_foreign(path):
    if path.suffix == ".png":
        Image.effect_mandelbrot((9, 9), (-2, -1, 1, 1), 9).save(path)
    elif path.suffix == ".npy":
        np.save(path, np.ones(3))
    else:
        path.write_text("mine")


def test_a_folder_of_samples_replaces_only_its_own_files(trainer, finished, call, tmp_path):
    command = sampling(trainer, finished, tmp_path)
    call(command)
    ours = snapshot(tmp_path)
    call(command)
    assert snapshot(tmp_path) == ours
    (tmp_path / "notes.md").write_text("This folder is mine.")
    for path in {name.suffix: tmp_path / name for name in ours}.values():
        make_foreign(path)
        assert_spared(call, command, path, tmp_path)


def test_files_that_are_only_named_like_samples_stay_in_place(trainer, finished, call, tmp_path):
    command = sampling(trainer, finished, tmp_path)
    call(command)
    for name in snapshot(tmp_path):
        make_foreign(tmp_path / name)
    theirs = snapshot(tmp_path)
    assert "--overwrite" in call(command, status=2).err
    assert snapshot(tmp_path) == theirs


def test_a_typed_file_is_replaced_only_if_it_is_of_that_kind(trainer, finished, call, tmp_path):
    make_foreign(out := tmp_path / "out.png")
    for _ in range(2):
        call(sampling(trainer, finished, out))
    assert Image.open(out).width > 9
    out.write_text("a,table\n")
    assert_spared(call, sampling(trainer, finished, out), out, tmp_path)


def test_a_commands_input_is_not_its_output(trainer, finished, call, tmp_path):
    flag = trainer.contract["picture_input"]
    photos = picture_folder(tmp_path / "photos", 8)
    photo = next(photos.rglob("*.JPG"))
    command = sampling(trainer, finished, photo, flag, photos if flag == "--data" else photo)
    assert_spared(call, command, photo, tmp_path)


def test_a_file_beside_the_typed_one_is_spared(trainer, finished, call, tmp_path):
    commands = [
        sampling(
            trainer, finished, tmp_path / "a" / trainer.contract.get("sample_name", "out.png")
        ),
        trainer.command("export", finished, "--out", tmp_path / "b/out.pt", "--format", "original")
        + trainer.flags("allow_loss"),
    ]
    for command, folder in zip(commands, (tmp_path / "a", tmp_path / "b"), strict=True):
        call(command)
        call(command)
        for path in [p for p in folder.iterdir() if p not in command and p.suffix != ".md"]:
            make_foreign(path)
            assert_spared(call, command, path, tmp_path)


def test_an_export_replaces_only_an_export(trainer, finished, call, tmp_path):
    def export(out, kind="safetensors"):
        flags = ["--format", kind, *trainer.flags("allow_loss")]
        return trainer.command("export", finished, "--out", out, *flags)

    for out in (tmp_path / "ours.safetensors", f"{tmp_path}/ours/") * 2:
        call(export(out))
    other = shutil.copytree(finished, tmp_path / "other")
    assert_spared(call, export(other / "model.safetensors"), other / "model.safetensors", other)
    foreign = tmp_path / "ours" / "model.safetensors"
    for out in (foreign, foreign.parent):
        save_file({"theirs": np.ones(2)}, foreign)
        assert_spared(call, export(out), foreign, foreign.parent)
    for kind in ("safetensors", "original"):
        make_foreign(table := tmp_path / "ours" / "table.csv")
        assert_spared(call, export(table, kind), table, table.parent)


def test_a_link_to_itself_is_bad_input(trainer, finished, call, tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    export = trainer.command("export", finished, "--out", loop)
    for command in (trainer.training(loop), export, sampling(trainer, finished, loop)):
        assert str(loop) in call(command, status=2).err


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.mark.parametrize("kind", ["pipe", "http"])
def test_a_token_stays_out_of_every_file(trainer, call, kind, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "0.tar", "w") as shard:
        for path in sorted(picture_folder(tmp_path / "photos", 8).rglob("*.*")):
            shard.add(path, path.name)
            if path.suffix == ".txt":
                path.write_text("1")
                shard.add(path, f"{path.stem}.cls")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        data = f"http://127.0.0.1:{server.server_port}/0.tar?sig=s3cr3t"
        data = f"pipe:TOKEN=s3cr3t cat {tmp_path}/0.tar" if kind == "pipe" else data
        flags = ["--preset", "demo", "--data", data, "--val-share", 0.3, *trainer.flags("stream")]
        flags += ["--wandb-project", "test"] * (trainer.name == "prior")  # it is slow to start
        try:
            for steps in (1, 2):  # A resume is given the address again.
                command = trainer.training(tmp_path / "out/run", *flags, "--max-steps", steps)
                said = call(command).err
        finally:
            server.shutdown()
    assert "after step 1" in said
    assert ("val_loss" in metrics(tmp_path / "out/run")[-1]) == ("validation" in trainer.declared)
    call(trainer.command("export", tmp_path / "out/run", "--out", f"{tmp_path}/out/export/"))
    call(["gencore", "report", tmp_path / "out/run", "--out", tmp_path / "out/page.html"])
    holders = {name.name for name, held in snapshot(tmp_path / "out").items() if b"s3cr3t" in held}
    assert not holders
