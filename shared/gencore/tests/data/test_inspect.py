import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gencore import UserError
from gencore.tools.cli import Inspect
from gencore.tools.inspect_data import inspect_data

UNTIDY = Path(__file__).parents[1] / "fixtures" / "untidy"
EXPECTED = json.loads((UNTIDY / "expected.json").read_text("utf-8"))


def test_the_command_counts_names_and_dumps(tmp_path):
    command = [Path(sys.executable).with_name("gencore"), "inspect", UNTIDY / "folder"]
    output = subprocess.check_output([*command, "--json", "--dump", tmp_path])
    summary = json.loads(output)
    assert (summary["usable"], summary["skipped"], summary["read_all"]) == (12, 3, True)
    assert [problem["name"] for problem in summary["problems"]] == EXPECTED["skipped"]
    assert len(list(tmp_path.iterdir())) == 2 * 12
    for name, facts in EXPECTED["usable"].items():
        stem = Path(name).stem
        assert (tmp_path / f"{stem}.txt").read_text("utf-8") == facts["caption"]
        top, bottom = np.array_split(np.asarray(Image.open(tmp_path / f"{stem}.png")), 2)
        assert (top.mean(), bottom.mean()) == pytest.approx((facts["top"], facts["bottom"]), abs=8)


def test_the_summary_and_repeated_names(tmp_path, capsys):
    for name, size in (("cat/1.png", (4, 9)), ("dog/1.png", (8, 6)), ("dog/1-2.png", (5, 7))):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size).save(tmp_path / "data" / name)
    (tmp_path / "data/dog/\x1b[2J.jpg").touch()
    inspect_data(Inspect(str(tmp_path / "data"), dump=str(tmp_path / "dump")))
    text = capsys.readouterr().out
    for line in ("3 usable, 1 skipped", "width: 4 to 8 px, median 5", "cat (1), dog (2)"):
        assert line in text
    assert "skipped dog/\\x1b[2J.jpg" in text
    assert len(list(tmp_path.glob("dump/*.png"))) == 3
    with pytest.raises(UserError, match="not an empty folder"):
        inspect_data(Inspect(str(tmp_path / "data"), dump=str(tmp_path / "data")))


@pytest.mark.parametrize(("limit", "usable"), [(None, 3), (2, 2)])
def test_a_stream_stays_inside_the_dump_folder(tmp_path, capsys, limit, usable):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        for name in ("../up.png", "b.png", "c.png"):
            tar.add(UNTIDY / "folder/clean.png", name)
    dump = tmp_path / "deep" / "dump"
    inspect_data(Inspect(str(tmp_path / "a.tar.gz"), json=True, dump=str(dump), limit=limit))
    summary = json.loads(capsys.readouterr().out)
    assert (summary["usable"], summary["read_all"]) == (usable, limit is None)
    assert {path.parent for path in tmp_path.rglob("*.png")} == {dump}
