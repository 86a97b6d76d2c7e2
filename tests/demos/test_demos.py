"""`nox -s demo`: each whole demo, as a new user runs it. It prints the results' figures."""

import json
import os
import time

from trainers import ENV, run


def test_the_demo_reaches_its_score(trainer, tmp_path):
    env = ENV | {"OMP_NUM_THREADS": os.environ.get("DEMO_THREADS", "2")}
    start = time.monotonic()
    run(trainer.command("train", "--device", "cpu"), cwd=tmp_path, env=env, timeout=None)
    seconds = time.monotonic() - start
    evaluation = trainer.command("eval", f"runs/{trainer.name}", "--device", "cpu")
    score = json.loads(run(evaluation, cwd=tmp_path, env=env, timeout=None).stdout)[
        "oracle_accuracy"
    ]
    print(f"\n{trainer.name}: {seconds:.0f} s, oracle_accuracy {score:.3f}")
    assert list(tmp_path.glob("runs/*/samples/*.png"))
    assert round(score, 2) >= trainer.contract["demo_score"]  # as docs/results.md gives it
