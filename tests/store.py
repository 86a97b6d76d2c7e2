"""`python tests/store.py PACKAGE NAME [PART ...]` adds what users store to tests/stored/NAME.

Run it with the Python of the release. Later versions must open all of it: see test_stored.py.

demo     a tiny run and export of the demo
files    runs on picture files, what `-prepare` makes of them, and the losses that follow
budget   a run with `--time-budget`, stopped shortly before its end
formats  stopped runs on each kind of data that the package's contract.toml lists under `formats`
presets  what `--print-config` prints for each preset
"""

import csv
import io
import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "shared" / "testing"))

from forking import in_fork, run_here
from trainers import ENV, TRAINERS, metrics, picture_folder, run

STEPS, WIDTH = 4, 0.15
STEPS_LEFT = 5


def sampling(trainer, model, folder, *flags, usual="sample"):
    out = folder / trainer.contract.get("sample_name", "out.png")
    flags = ["--out", out, "--seed", 1, "--device", "cpu", *trainer.flags(usual), *flags]
    return trainer.command(trainer.sampler, model, *flags)


def sampling_on(trainer, model, folder, data):
    """For a model that was trained on a `picture_folder`, which is now at `data`."""
    usual = "sample_on_files" if "sample_on_files" in trainer.contract else "sample"
    command = sampling(trainer, model, folder, usual=usual)
    return [data if word == "{data}" else word for word in command]


def on_files(trainer, data, run_dir, steps):
    flags = ["--preset", "demo", "--data", data, "--max-steps", steps, "--keep-last", 1]
    return trainer.training(run_dir, *flags, *trainer.flags("stored"))


def losses(run_dir):
    return [row["loss"] for row in metrics(run_dir)]


def store_demo(trainer, folder):
    # Relative paths, so that nothing in the files names this machine.
    flags = ["--max-steps", STEPS, "--keep-last", 1, "--post-hoc-ema", "--post-hoc-every", 2]
    run(trainer.training("run", *flags, *trainer.flags("stored")), cwd=folder)
    run(trainer.command("export", "run", "--out", "export/"), cwd=folder)
    run(sampling(trainer, "export", folder / "sampled"), cwd=folder)
    run(sampling(trainer, "run", folder / "mixed", "--ema-width", WIDTH), cwd=folder)
    for unwanted in ("report.html", ".lock"):
        (folder / "run" / unwanted).unlink()


def nested_folder(root, count):
    """Splits below the classes, and NVIDIA's dataset.json: version 0.1 overlooked both."""
    picture_folder(root, count)
    labels = []
    for number, image in enumerate(sorted(root.glob("*/*.JPG"))):
        (split := image.with_name(("train", "train", "test")[number % 3])).mkdir(exist_ok=True)
        for file in (image, image.with_suffix(".txt")):
            file.rename(split / file.name)
        labels.append([str((split / image.name).relative_to(root)), number % 5])
    (root / "dataset.json").write_text(json.dumps({"labels": labels}))


def store_on_files(trainer, folder, make=picture_folder):
    with tempfile.TemporaryDirectory() as temporary:  # a run records its data's absolute path
        here, expected = Path(temporary), {}
        make(here / "photos", 10)
        run(on_files(trainer, "photos", "run", STEPS), cwd=here)
        if f"{trainer.name}-prepare" in trainer.scripts:
            flags = [flag.replace("{run}", "run") for flag in trainer.flags("prepare")]
            run(
                trainer.command("prepare", *flags, "--data", "photos", "--out", "prepared"),
                cwd=here,
            )
        unwanted = shutil.ignore_patterns("report.html", ".lock", "model.safetensors")
        shutil.copytree(here, folder, ignore=unwanted)
        run(on_files(trainer, "photos", "run", STEPS + 2), cwd=here)
        expected["run"] = losses(here / "run")
        if (here / "prepared").exists() and trainer.contract.get("trains_on_prepared", True):
            run(on_files(trainer, "prepared", "again", 2), cwd=here)
            expected["prepared"] = losses(here / "again")
    (folder / "losses.json").write_text(json.dumps(expected))


def pictures(count):
    """The name, bytes, caption and class of each picture, in an order that is not the names'."""
    with tempfile.TemporaryDirectory() as temporary:
        paths = sorted(picture_folder(Path(temporary), count).glob("*/*.JPG"), reverse=True)
        captions = [path.with_suffix(".txt").read_text() for path in paths]
        return [
            (path.stem, path.read_bytes(), caption, path.parent.name)
            for path, caption in zip(paths, captions, strict=True)
        ]


def table(root):
    root.mkdir()
    with (root / "metadata.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "text", "label"])
        for name, content, caption, label in pictures(14):
            (root / f"{name}.jpg").write_bytes(content)
            writer.writerow([f"{name}.jpg", f"{caption}, in a table", label])


def tars(root):
    root.mkdir()
    for shard in range(2):
        with tarfile.open(root / f"{shard}.tar", "w") as tar:
            for name, content, caption, _ in pictures(14)[shard::2]:
                for ending, member in (("jpg", content), ("txt", caption.encode())):
                    header = tarfile.TarInfo(f"{name}.{ending}")
                    header.size = len(member)
                    tar.addfile(header, io.BytesIO(member))


def _rows():
    import datasets

    _, contents, captions, labels = zip(*pictures(14), strict=True)
    images = [{"bytes": content, "path": None} for content in contents]
    rows = datasets.Dataset.from_dict({"image": images, "text": captions, "label": labels})
    return rows.cast_column("image", datasets.Image()).class_encode_column("label")


def parquet(root):
    for shard in range(2):
        _rows().shard(2, shard).to_parquet(root / f"train-{shard:05}-of-00002.parquet")


def saved_dataset(root):
    import datasets

    datasets.DatasetDict(train=_rows()).save_to_disk(root, num_shards={"train": 2})


FORMATS = {
    "table": (table, "data"),
    "tars": (tars, "data"),
    "stream": (tars, "pipe:cat data/{0..1}.tar"),
    "parquet": (parquet, "data"),
    "saved-dataset": (saved_dataset, "data"),
    "load-dataset": (parquet, "hf:data"),
}


def _run_in(folder, command, stop=False):
    """With `stop`, the process gets a real SIGTERM when STEPS_LEFT steps are left."""
    from gencore.runs import Run

    def end_step(self, step, end_step=Run.end_step):
        if stop and step == self.config.max_steps - STEPS_LEFT and not self.config.dry_run:
            signal.raise_signal(signal.SIGTERM)
        end_step(self, step)

    Run.end_step = end_step
    os.chdir(folder)
    return run_here(command, 75 if stop else 0)


def store_stopped(trainer, folder, make, flags):
    """A stopped run and its data, with the flags, and the losses and samples that follow."""
    flags = [*map(str, flags), "--device", "cpu", "--log-every", "1", "--run-dir", "run"]
    with tempfile.TemporaryDirectory() as temporary:
        here = Path(temporary)
        make(here / "data")
        in_fork(_run_in, here, trainer.command("train", *flags), True)
        if (here / "run" / "best.safetensors").exists():
            scoring = [*trainer.flags("eval"), *trainer.flags("eval_on_files"), "--num", 4]
            in_fork(_run_in, here, trainer.command("eval", "run", *scoring))
            for model, name in (("run", "sampled"), ("run/best.safetensors", "sampled-best")):
                in_fork(_run_in, here, sampling_on(trainer, model, folder / name, "data"))
        unwanted = shutil.ignore_patterns("report.html", ".lock", "samples")
        shutil.copytree(here, folder, ignore=unwanted, dirs_exist_ok=True)
        in_fork(_run_in, here, trainer.command("train", *flags))
        expected = {"flags": flags, "rows": rows(here / "run")[-STEPS_LEFT:]}
    (folder / "stopped.json").write_text(json.dumps(expected, indent=1) + "\n")


def rows(run_dir):
    return [{key: row[key] for key in ("step", "loss", "lr")} for row in metrics(run_dir)]


def store_budget(trainer, home):
    flags = ["--data", "data", "--time-budget", "15s", "--val-share", 0.2, "--keep-last", 1]
    flags += trainer.flags("budget")
    store_stopped(trainer, home / "budget", lambda root: picture_folder(root, 20), flags)


def store_formats(trainer, home):
    flags = ["--preset", "demo", "--max-steps", 2 + STEPS_LEFT, "--global-batch-size", 4]
    flags += ["--sample-every", 0, *trainer.flags("train"), *trainer.flags("formats_size")]
    for name in trainer.flags("formats"):
        make, address = FORMATS[name]
        store_stopped(trainer, home / f"on-{name}", make, ["--data", address, *flags])


def store_presets(trainer, home):
    (home / "presets").mkdir()
    for preset in trainer.presets:
        text, _ = in_fork(run_here, trainer.command("train", "--preset", preset, "--print-config"))
        (home / "presets" / f"{preset}.yaml").write_text(text)


def store_files(trainer, home):
    store_on_files(trainer, home / "on-files")
    store_on_files(trainer, home / "on-nested", nested_folder)


PARTS = {
    "demo": store_demo,
    "files": store_files,
    "budget": store_budget,
    "formats": store_formats,
    "presets": store_presets,
}

if __name__ == "__main__":
    os.environ.update(ENV)
    chosen = {trainer.name: trainer for trainer in TRAINERS}[sys.argv[1]]
    home = chosen.folder / "tests" / "stored" / sys.argv[2]
    home.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[3:] or PARTS:
        PARTS[part](chosen, home)
