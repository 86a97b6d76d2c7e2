"""The training step against gencore's recording fake of the plugin. It has not run on a card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import TINY, metrics

FAKE = Path(__file__).parents[3] / "shared" / "gencore" / "tests" / "fake_gaudi"
SETTINGS = {"mask_mode": "residual", "max_steps": 7, "log_every": 7, "revive_every": 2}


def test_a_step_is_marked_static_and_never_waits(train, tmp_path):
    settings = {**TINY, **SETTINGS, "device": "hpu", "run_dir": str(tmp_path / "card")}
    code = f"import vqvae_hpu as v; v.train(v.Config.create(**{settings!r}))"
    env = {**os.environ, "PYTHONPATH": str(FAKE), "FAKE_GAUDI": str(tmp_path)}
    env |= {"PT_HPU_LAZY_MODE": "1", "FAKE_GAUDI_OPERATIONS": "1"}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    events = [json.loads(line) for line in (tmp_path / "0.jsonl").read_text().splitlines()]
    names = [event["event"] for event in events]
    first, last = names.index("backward"), len(names) - names[::-1].index("mark")
    # No wait and no seeding among them. Two steps update the tokenizer, and five update both.
    assert names[first:last] == ["backward", "mark", "step", "mark"] * (2 + 2 * 5)
    graphs = [event["graph"] for event in events if event["event"] == "mark"]
    assert graphs[-16:-8] == graphs[-8:]  # one step with a revival and one without, twice
    expected = metrics(train(**SETTINGS))[-1]
    for name in ("loss", "d_loss"):
        assert metrics(tmp_path / "card")[-1][name] == pytest.approx(expected[name], rel=0.01)
