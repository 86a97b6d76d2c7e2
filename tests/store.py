"""`python tests/store.py PACKAGE NAME` adds a tiny run and export to a package's tests/stored/NAME.

Later versions must open them: see test_stored.py.
"""

import sys

from trainers import TRAINERS, run

STEPS, WIDTH = 4, 0.15


def sampling(trainer, model, folder, *flags):
    out = folder / trainer.contract.get("sample_name", "out.png")
    flags = ["--out", out, "--seed", 1, "--device", "cpu", *trainer.flags("sample"), *flags]
    return trainer.command(trainer.sampler, model, *flags)


def store(trainer, name):
    folder = trainer.folder / "tests" / "stored" / name
    folder.mkdir(parents=True)
    # Relative paths, so that nothing in the files names this machine.
    flags = ["--max-steps", STEPS, "--keep-last", 1, "--post-hoc-ema", "--post-hoc-every", 2]
    run(trainer.training("run", *flags, *trainer.flags("stored")), cwd=folder)
    run(trainer.command("export", "run", "--out", "export/"), cwd=folder)
    run(sampling(trainer, "export", folder / "sampled"), cwd=folder)
    run(sampling(trainer, "run", folder / "mixed", "--ema-width", WIDTH), cwd=folder)
    for unwanted in ("report.html", ".lock"):
        (folder / "run" / unwanted).unlink()


if __name__ == "__main__":
    store({trainer.name: trainer for trainer in TRAINERS}[sys.argv[1]], sys.argv[2])
