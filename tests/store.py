"""`python tests/store.py PACKAGE NAME` adds what users store to a package's tests/stored/NAME.

That is a tiny run and export of the demo and, under on-files/, a run on picture files, what
`-prepare` makes of them, and the losses with which this version goes on from each. Later versions
must open them: see test_stored.py.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from trainers import TRAINERS, metrics, picture_folder, run

STEPS, WIDTH = 4, 0.15


def sampling(trainer, model, folder, *flags):
    out = folder / trainer.contract.get("sample_name", "out.png")
    flags = ["--out", out, "--seed", 1, "--device", "cpu", *trainer.flags("sample"), *flags]
    return trainer.command(trainer.sampler, model, *flags)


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


if __name__ == "__main__":
    chosen = {trainer.name: trainer for trainer in TRAINERS}[sys.argv[1]]
    home = chosen.folder / "tests" / "stored" / sys.argv[2]
    home.mkdir(parents=True)
    store_demo(chosen, home)
    store_on_files(chosen, home / "on-files")
    store_on_files(chosen, home / "on-nested", nested_folder)
