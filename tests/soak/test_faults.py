"""Every package under kills, signals, full disks, damage, resharding and failing data."""

import http.server
import io
import itertools
import os
import random
import shutil
import signal
import tarfile
import threading
import time
from collections import Counter

import pytest
from forked import train, training, wait_until
from trainers import STEPS, TIMEOUT, checkpoint_steps, metrics, run, same_bits, weights

from gencore.demo import Scenes

KILLS = 20


@pytest.fixture(scope="session")
def steady(trainer, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("steady") / "run"
    train(trainer, run_dir)
    return run_dir


def assert_ends_as(steady, trainer, run_dir, *flags):
    train(trainer, run_dir, *flags)
    assert same_bits(weights(run_dir), weights(steady))
    assert [row["step"] for row in metrics(run_dir)] == list(range(1, STEPS + 1))
    assert not list(run_dir.glob("checkpoints/.*"))


def newest(run_dir):
    return max(checkpoint_steps(run_dir), default=0)


def activity(run_dir):
    """What the checkpoint writer is doing, or was doing when it was killed."""
    aside = [int(path.stem[6:]) for path in run_dir.glob("checkpoints/.step-*.partial")]
    return "other" if not aside else "save" if max(aside) > newest(run_dir) else "rotation"


def kill_once(trainer, run_dir, aim, rng):
    """What the kill interrupted, or None if the run finished first."""
    before = newest(run_dir)
    with training(trainer, run_dir) as process:
        if aim == "start":
            time.sleep(rng.uniform(0, 0.5))
        elif not wait_until(process, lambda: newest(run_dir) > before):
            return None
        elif aim == "other":
            time.sleep(rng.uniform(0, 0.1))
        elif not wait_until(process, lambda: activity(run_dir) == aim):
            return None
    if process.exitcode != -signal.SIGKILL:
        assert process.exitcode == 0, process.errors()
        return None
    return activity(run_dir) if "steps of" in process.errors() else "start"


def test_kills_at_random_moments(trainer, steady, tmp_path):
    rng, kills = random.Random(trainer.name), Counter()
    aims = itertools.cycle(["other", "save", "rotation", "start", "rotation"])
    for number in range(10 * KILLS):
        run_dir = tmp_path / f"run-{number}"
        while newest(run_dir) < STEPS - 4 and (hit := kill_once(trainer, run_dir, next(aims), rng)):
            kills[hit] += 1
        assert_ends_as(steady, trainer, run_dir)
        if kills.total() >= KILLS and kills["save"] and kills["rotation"]:
            print(f"\n{trainer.name}: {kills.total()} kills in {number + 1} runs: {dict(kills)}")
            return
    pytest.fail(f"the kills missed their moments: {kills}")


def test_each_stop_signal(trainer, steady, tmp_path):
    run_dir = tmp_path / "run"
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        before = newest(run_dir)
        with training(trainer, run_dir) as process:
            assert wait_until(process, lambda before=before: newest(run_dir) > before)
            os.kill(process.pid, number)
            process.join(TIMEOUT)
        assert process.exitcode == 75, process.errors()
    assert_ends_as(steady, trainer, run_dir)


@pytest.mark.parametrize("where", ["save", "log"])
def test_a_full_disk(trainer, steady, tmp_path, where):
    run_dir = tmp_path / "run"
    with training(trainer, run_dir) as process:
        assert wait_until(process, lambda: newest(run_dir) >= 24)
    before = checkpoint_steps(run_dir)
    log = (run_dir / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    room = len(b"".join(log[: before[-1]])) + (20 if where == "log" else 8000)
    errors = train(trainer, run_dir, status=1, file_limit=room)
    assert ("Could not save" if where == "save" else "Could not write the log") in errors
    assert checkpoint_steps(run_dir) == before
    assert_ends_as(steady, trainer, run_dir)


def test_each_file_of_the_newest_checkpoint_cut_or_flipped(trainer, steady, tmp_path):
    rng, last = random.Random(0), f"checkpoints/step-{STEPS:08d}"
    files = sorted(path.name for path in (steady / last).iterdir())
    for number, (name, cut) in enumerate(itertools.product(files, (True, False))):
        run_dir = shutil.copytree(steady, tmp_path / f"run-{number}")
        (run_dir / "model.safetensors").unlink()
        content = bytearray((run_dir / last / name).read_bytes())
        place = rng.randrange(len(content))
        content[place] ^= 0x10
        (run_dir / last / name).write_bytes(content[:place] if cut else content)
        assert_ends_as(steady, trainer, run_dir)
        assert len(list(run_dir.glob("checkpoints/damaged-*"))) == 1


def test_fsdp_then_ddp_on_three_then_one(trainer, tmp_path):
    run_dir, batch = tmp_path / "run", ["--global-batch-size", 6, "--sample-every", 4]
    stages = [["--nproc", 2, "--sharding", "fsdp"], ["--nproc", 3], []]
    for number, stage in enumerate(stages, start=1):
        run(trainer.training(run_dir, *batch, *stage, "--max-steps", number * 12))
        if number == 1:
            run(trainer.command("export", run_dir, "--out", tmp_path / "fsdp.safetensors"))
    assert [row["step"] for row in metrics(run_dir)] == list(range(1, 37))


def test_fsdp_trains_as_ddp_does(trainer, tmp_path):
    for sharding in ("ddp", "fsdp"):
        run(trainer.training(tmp_path / sharding, "--nproc", 2, "--sharding", sharding))
    ddp, fsdp = ([row["loss"] for row in metrics(tmp_path / name)] for name in ("ddp", "fsdp"))
    assert fsdp[:8] == pytest.approx(ddp[:8], rel=1e-3)


def shard(number, *, cut=False):
    """Ten scenes, one of them with a ruined picture."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for index in range(10):
            scene = Scenes()[10 * number + index]
            scene.image().save(picture := io.BytesIO(), "PNG")
            png = picture.getvalue()[: 40 if index == 3 else None]
            members = {"png": png, "txt": scene.captions[0].encode(), "cls": b"%d" % (index % 2)}
            for suffix, raw in members.items():
                info = tarfile.TarInfo(f"{number}{index}.{suffix}")
                info.size = len(raw)
                tar.addfile(info, io.BytesIO(raw))
    return content.getvalue()[: 20_000 if cut else None]


@pytest.fixture
def server():
    """Three shards on loopback. While `server.drops` is set, every third answer breaks off."""
    shards, answers = [shard(number) for number in range(3)], itertools.count()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = shards[int(self.path[1])]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            breaks = self.server.drops and next(answers) % 3 == 0
            self.wfile.write(content[: 15_000 if breaks else None])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.drops = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_stream_that_drops_and_a_kill(trainer, server, tmp_path):
    data = f"http://127.0.0.1:{server.server_port}/{{0..2}}.tar"
    flags = ["--preset", "demo", "--data", data, *trainer.flags("stream")]
    flags += ["--source.max-bad-share", "0.5"]
    steady, run_dir = tmp_path / "steady", tmp_path / "run"
    train(trainer, steady, *flags)
    assert metrics(steady)[-1]["skipped_samples"] > 0
    server.drops = True
    with training(trainer, run_dir, *flags) as process:
        assert wait_until(process, lambda: newest(run_dir) >= 10)
    assert_ends_as(steady, trainer, run_dir, *flags)


def test_a_cut_shard_is_named_and_its_whole_samples_train(trainer, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(2):
        (tmp_path / "data" / f"{number}.tar").write_bytes(shard(number, cut=number == 1))
    errors = train(trainer, tmp_path / "run", "--preset", "demo", "--data", tmp_path / "data")
    assert "1.tar" in errors and "0.tar/03" in errors
