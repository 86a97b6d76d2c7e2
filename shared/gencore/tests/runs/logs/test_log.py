import io
import json
import math
import sys
import time
from html.parser import HTMLParser

import pytest
import torch
from toy_trainer import Crash, assert_same, crash_at, read_metrics, toy_config, train

from gencore.errors import UserError
from gencore.pictures import grid, save_picture
from gencore.processes import World
from gencore.runs import Log
from gencore.runs.history import History, note_skipped


def rows(folder):
    return read_metrics(folder)


def test_a_line_holds_means_last_numbers_counts_and_strict_json(tmp_path):
    log = Log(tmp_path, toy_config(tmp_path), World(), 0)
    log.record(loss=torch.tensor(1.0), lr=0.1)
    log.record(loss=torch.tensor(4.0), lr=0.2, odd=torch.tensor(math.nan))
    log.write(2, {"skipped": 3})
    log.record(loss=torch.tensor(7.0))
    log.write(3, {})
    first, second = rows(tmp_path)
    assert first.pop("samples_per_s") > 0
    assert first == {"step": 2, "loss": 2.5, "odd": None, "lr": 0.2, "skipped": 3}
    assert second["loss"] == 7


def test_lines_come_when_due_with_scores_and_at_the_end(tmp_path, capsys):
    train(tmp_path, lambda run, step: step == 1 and run.log.scores({"fid": 2.5}), log_every=4)
    assert [(row["step"], row.get("fid")) for row in rows(tmp_path)] == [
        (1, 2.5),
        (4, None),
        (6, None),
    ]
    out, err = capsys.readouterr()
    assert "step 4/6  loss " in err and "samples/s" in err and " left\n" in err
    assert out == "" and "\r" not in err


def test_a_terminal_gets_a_bar_that_starts_at_the_resumed_step(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    train(tmp_path, max_steps=2)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    train(tmp_path)
    shown = terminal.getvalue()
    assert all(text in shown for text in ("\r", "| 2/6 [", "| 6/6 [", "loss ", "samples/s"))
    assert "step 3/6" not in shown


def test_the_report_shows_users_text_as_text(tmp_path):
    text = "<script>\"'{x} & $(y)"
    folder = tmp_path / text

    def during(run, step):
        run.log.scores({text: step})
        run.log.picture(step, grid(torch.zeros(1, 3, 4, 4)), text)

    train(folder, during, wandb_name=text, max_steps=2)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    assert [tag for tag, _ in tags].count("script") == 1  # the slider's
    assert [a["alt"] for tag, a in tags if tag == "img"] == [f"{text}, step {n}" for n in (1, 2)]
    assert f"{text} by step" in [a["aria-label"] for tag, a in tags if tag == "svg"]
    assert {f"toy: {text}", "Step 2 of 2."} <= set(texts)


@pytest.mark.parametrize("share_data", [False, True])
def test_real_pictures_reach_the_report_and_tensorboard_only_by_the_flag(share_data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def during(run, step):
        run.log.picture(step, grid(torch.zeros(1, 3, 4, 4)), "drawn")
        run.log.table(step, "real", ["my caption"], {"original": torch.ones(1, 3, 4, 4)})

    train(tmp_path, during, max_steps=1, data="hf:mine", tensorboard=True, share_data=share_data)
    assert len(list(tmp_path.glob("samples/*.png"))) == 2
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 1 + share_data
    assert ("my caption" in page) == share_data != ("--share-data" in page)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(board.Tags()["images"]) == ["drawn", "real"][: 1 + share_data]


def test_half_a_line_costs_only_that_line(tmp_path):
    train(tmp_path, max_steps=2)
    note_skipped(tmp_path, {"a.jpg": "empty"})
    for name in ("metrics.jsonl", "skipped.jsonl"):
        with (tmp_path / name).open("a") as file:
            file.write('{"step": 3, "name": "b.j')
    note_skipped(tmp_path, {"c.jpg": "cut"})
    train(tmp_path)
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert History.read(tmp_path).skipped == {"a.jpg": "empty", "c.jpg": "cut"}


def test_losses_that_version_0_1_left_in_its_cache_are_in_the_history(tmp_path):
    train(tmp_path, max_steps=2)
    note_skipped(tmp_path, {"a.jpg": "empty"})
    (tmp_path / "cache").mkdir()
    manifest = '{"counts": {"skipped_samples": 2}, "skipped": {"b.jpg": "cut"}}'
    (tmp_path / "cache" / "cache.json").write_text(manifest)
    history = History.read(tmp_path)
    assert history.counts["skipped_samples"] == 2
    assert history.skipped == {"a.jpg": "empty", "b.jpg": "cut"}
    (tmp_path / "cache" / "cache.json").write_text(manifest[:20])
    assert History.read(tmp_path).skipped == {"a.jpg": "empty"}


def test_a_mount_without_chmod_trains(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    expected = train(tmp_path / "plain", post_hoc_ema=True)
    for name in ("chmod", "fchmod"):
        monkeypatch.setattr(f"os.{name}", refuse)
    assert_same(train(tmp_path / "mount", post_hoc_ema=True), expected)
    assert (tmp_path / "mount" / "model.safetensors").exists()


def test_a_grid_places_and_enlarges_images(tmp_path):
    picture = grid(torch.tensor([-1, 0.5, 2]).view(3, 1, 1, 1).expand(3, 1, 8, 8))
    assert (picture.size, picture.mode) == ((134, 134), "L")
    assert [picture.getpixel(at) for at in ((2, 2), (68, 65), (65, 68))] == [0, 128, 255]
    labelled = grid(torch.ones(1, 3, 8, 8), row_labels=["é 猫 " * 999])
    assert labelled.convert("L").getextrema()[0] < 128
    with pytest.raises(UserError, match=r"\.png"):
        save_picture(picture, tmp_path / "x.txt")


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    library = pytest.importorskip("wandb")
    yield library
    library.teardown()


def wandb_rows(file):
    """A .wandb file is a 7-byte header, then records in LevelDB's 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if (room := -at % 32768) in range(1, 7):
            at += room
            continue
        length, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        pending, at = pending + raw[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            items, pending = Record.FromString(pending).history.item, b""
            yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def test_wandb_gets_the_rows_and_pictures_under_one_run_id(tmp_path, wandb, capsys):
    def during(run, step):
        run.log.picture(step, grid(torch.zeros(1, 3, 4, 4)))

    folder, sent, ids = tmp_path / "run", [], set()
    for steps in (2, 4):
        train(folder, during, wandb_project="toys", max_steps=steps)
        newest = max(folder.glob("wandb/offline-*/*.wandb"), key=lambda f: f.stat().st_mtime_ns)
        ids.add(newest.name)
        sent += [(row["step"], row["loss"]) for row in wandb_rows(newest) if "loss" in row]
    assert "wandb is off" not in capsys.readouterr().err
    assert sent == [(row["step"], row["loss"]) for row in rows(folder)] and len(sent) == 4
    assert ids == {f"run-{(folder / 'wandb/run-id').read_text()}.wandb"}
    assert list(folder.glob("wandb/offline-*/files/media/images/*.png"))


def test_wandb_failing_at_the_start_does_not_end_training(tmp_path, wandb, capsys):
    train(tmp_path / "run", wandb_project="no/slashes")
    assert capsys.readouterr().err.count("wandb is off") == 1
    assert len(rows(tmp_path / "run")) == 6


def test_wandb_failing_in_the_middle_does_not_end_training(tmp_path, wandb, capsys):
    def fail(*_):
        raise BrokenPipeError("the service is gone")

    def during(_, step):
        if step == 3:
            wandb.run.log = fail

    train(tmp_path / "run", during, wandb_project="toys")
    assert capsys.readouterr().err.count("(the service is gone)") == 1
    assert len(rows(tmp_path / "run")) == 6
    assert wandb.run is None


def test_a_missing_wandb_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(tmp_path, wandb_project="toys")
    assert "pip install wandb" in capsys.readouterr().err


def test_tensorboard_gets_each_step_once_and_the_pictures(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def during(run, step):
        run.log.picture(step, grid(torch.zeros(1, 3, 4, 4)))

    with pytest.raises(Crash):
        train(tmp_path, crash_at(4), tensorboard=True, lr=0.5)  # step 3 is past the checkpoint
    time.sleep(1)  # its files are read in the order of their names, which count seconds
    train(tmp_path, during, tensorboard=True)
    board = events.EventAccumulator(str(tmp_path / "tensorboard"), {"images": 0}).Reload()
    sent = {event.step: event.value for event in board.Scalars("loss")}
    assert len(board.Scalars("loss")) == 6
    assert sent == pytest.approx({row["step"]: row["loss"] for row in rows(tmp_path)})
    assert [event.step for event in board.Images("samples")] == [3, 4, 5, 6]


def test_tensorboard_failing_does_not_end_training(tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    train(tmp_path, tensorboard=True)
    assert capsys.readouterr().err.count("TensorBoard is off") == 1
    assert len(rows(tmp_path)) == 6


def test_utilisation_is_the_models_arithmetic_over_the_peak(tmp_path):
    plain = train(tmp_path / "plain")
    assert_same(train(tmp_path / "run", peak_tflops=1e-9), plain)
    assert "mfu" not in rows(tmp_path / "plain")[0]
    # Per sample: two products forward, and three backward, as the input needs no gradient.
    flops = 2 * (2 * 3 * 5 + 3 * 5 * 1)
    for row in rows(tmp_path / "run"):
        assert row["mfu"] == pytest.approx(flops * row["samples_per_s"] / 1e3, rel=0.01)
