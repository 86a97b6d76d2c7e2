"""Shards from a server, the Hub or a command. Every server here is this test's own, on loopback."""

import base64
import http.server
import json
import logging
import socket
import threading
import time
import warnings
from contextlib import contextmanager
from email.utils import formatdate
from importlib.util import find_spec

import pytest
from huggingface_hub import HfFileSystem, constants
from source_files import level, pairs, samples, tar, write

from gencore import hub as our_hub
from gencore.data import Batches, DataOptions, ImageTransform, open_source, write_cache
from gencore.data.formats import tar_streamed
from gencore.errors import UserError
from gencore.processes import World
from gencore.runs.validation import ValidationData, held_out_examples
from gencore.settings import RunConfig

SHARD = tar(pairs(range(5)))
SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    waited = []
    monkeypatch.setattr(tar_streamed, "time", type("time", (), {"sleep": waited.append}))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return waited


@contextmanager
def serving(answer):
    """`answer(request)` gives the status, the headers and the body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(pauses, as_date):
    asked = formatdate(time.time() + 200, usegmt=True) if as_date else 200
    replies = [(429, {"Retry-After": asked}, b"")]
    with serving(lambda _: replies.pop() if replies else (200, {}, SHARD)) as address:
        open_source(f"{address}/0.tar", quiet=True)
    assert pauses == [pytest.approx(200, abs=60 * as_date)]


def test_a_reply_that_is_cut_short_goes_on_from_its_last_byte(pauses):
    ranges = []

    def answer(request):
        ranges.append(request.headers["Range"])
        start = int((ranges[-1] or "bytes=0-")[6:-1])
        return 206 if start else 200, {"Content-Length": len(SHARD) - start}, SHARD[start:][:9000]

    with serving(answer) as address:
        source = open_source(f"{address}/0.tar")
        ranges.clear()
        assert [level(sample) for sample in source.read(0)] == [0, 1, 2, 3, 4]
    assert (ranges, pauses) == ([None, "bytes=9000-", "bytes=18000-"], [])


@pytest.mark.parametrize(("login", "sent"), [("me:s%40c", b"me:s@c"), (SECRET, b"s3cr3t:")])
def test_a_login_goes_to_the_server_and_not_to_the_resolver(monkeypatch, login, sent):
    hosts, resolve = set(), socket.getaddrinfo

    def only_loopback(host, *rest):
        hosts.add(host)
        return resolve("127.0.0.1", *rest)

    def answer(request):
        is_known = request.headers["Authorization"] == f"Basic {base64.b64encode(sent).decode()}"
        return (200, {}, SHARD) if is_known else (401, {}, b"")

    with serving(answer) as address:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        source = open_source(address.replace("//", f"//{login}@") + "/0.tar")
        assert len(list(source.read(0))) == 5 and hosts == {"127.0.0.1"}


def loader(data, **options):
    source = open_source(data, DataOptions(**options))
    return Batches(source, ImageTransform(4), World(), global_batch_size=2, seed=0)


def test_the_same_shards_resume_at_any_address_and_others_do_not(tmp_path):
    other = tar(pairs(range(5, 9)))
    write(tmp_path, {"0.tar": SHARD})
    with serving(lambda r: (200, {}, other if "other" in r.path else SHARD)) as address:
        first = loader(f"{address}/a/0.tar?sig=1")
        next(first)
        state, expected = first.state_dict(), next(first)[0]["image"]
        for same in (
            f"{address}/a/0.tar?sig=2",
            f"{address}/b/0.tar",
            f"pipe:T=2 cat {tmp_path}/0.tar",
        ):
            resumed = loader(same)
            resumed.load_state_dict(state)
            assert next(resumed)[0]["image"].equal(expected)
        for changed in ("a/0.tar?set=other", "other/0.tar", "a/{0..1}.tar"):
            with pytest.raises(UserError, match="other samples"):
                loader(f"{address}/{changed}").load_state_dict(state)


@pytest.mark.parametrize(
    "template",
    [
        "{server}/{shards}?sig={secret}",
        "pipe:TOKEN={secret} cat {folder}/{shards}",
        "pipe:cat {folder}/{shards} || (echo bad key {secret} >&2; false)",
    ],
)
def test_no_token_reaches_messages_keys_state_or_a_cache(tmp_path, capsys, template):
    shard = tar([*pairs(range(4)), ("9.png", b"broken")])
    folder = write(tmp_path / "data", {"0.tar": shard})
    with serving(lambda r: (200, {}, shard) if "0.tar" in r.path else (403, {}, b"")) as server:
        data = template.format(server=server, folder=folder, shards="{0..1}.tar", secret=SECRET)
        lenient = {"skip_broken_shards": True, "max_bad_share": 0.5}
        batches = loader(data, **lenient)
        for _ in range(4):
            next(batches)
        arguments = (
            open_source(data, DataOptions(**lenient)),
            ImageTransform(4),
            lambda b: {"x": b["image"]},
            World(),
        )
        write_cache(tmp_path / "out", *arguments, recipe={}, batch_size=2)
        with pytest.raises(UserError) as refusal:
            open_source(data.replace("{0..1}", "1"))
    assert len(batches.named_problems()) == 2
    shared = [str(refusal.value), capsys.readouterr().err, json.dumps(batches.named_problems())]
    assert all("1.tar" in text for text in shared)
    shared += [json.dumps(batches.state_dict())]
    shared += [str(path.read_bytes()) for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not [text for text in shared if SECRET in text]


def test_two_commands_with_shards_of_one_name_are_told_apart_for_validation(tmp_path):
    write(tmp_path, {"a/0.tar": SHARD, "b/0.tar": tar(pairs([7]))})
    train, other = (f"pipe:cat {tmp_path}/{folder}/0.tar" for folder in "ab")

    def opened(data, options):
        return ValidationData(open_source(data, options), ImageTransform(4))

    found = held_out_examples(RunConfig(data=train, val_data=other), open_source(train), opened)
    assert list(found.source.shards) == [other]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `files` as the dataset a/b at the revision v1, to those who have the token."""
    files = {}

    def answer(request):
        path = request.path.partition("?")[0]
        if "/a/gated" in path or request.headers["Authorization"] != "Bearer hf_mine":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if "/tree/v1" in path:
            listing = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files
            ]
            return 200, {}, json.dumps(listing).encode()
        if "/revision/v1" in path:
            return 200, {}, json.dumps({"id": "a/b", "sha": "1" * 40}).encode()
        if (name := path.removeprefix("/datasets/a/b/resolve/v1/")) in files:
            return 200, {"X-Repo-Commit": "1" * 40, "ETag": "2" * 40}, files[name]
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    with serving(answer) as address:
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (
            settings | {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path)}
        ).items():
            monkeypatch.setattr(constants, name, value)
        if find_spec("datasets"):  # It has an address of its own.
            monkeypatch.setattr("datasets.config.HF_ENDPOINT", address)
            monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_mine")
        HfFileSystem.clear_instance_cache()
        yield files
    HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("pattern", ["train-{0..1}.tar", "*.tar"])
def test_shards_on_the_hub(hub, pattern):
    hub |= {"train-0.tar": SHARD, "train-1.tar": tar(pairs([7])), "val-0.tar": SHARD}
    source = open_source(f"hf://datasets/a/b@v1/{pattern}", need=("image", "caption"))
    assert len(source.shards) == 2 and [level(sample) for sample in source.read(1)] == [7]


def test_parquet_on_the_hub(hub):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    writer.write_table(
        arrow.table({"image": [pairs([3])[0][1]]}), sink := arrow.BufferOutputStream()
    )
    hub["0.parquet"] = sink.getvalue().to_pybytes()
    assert [level(s) for s in samples(open_source("hf://datasets/a/b@v1/0.parquet"))] == [3]


@pytest.mark.parametrize(
    "data", ["hf:a/gated", "hf:a/gated@v1", "hf://datasets/a/gated/{0..1}.tar"]
)
def test_a_gated_data_set_is_called_gated(hub, data):
    if not data.startswith("hf://"):
        pytest.importorskip("datasets")
    with pytest.raises(UserError, match=r"is gated.*hf auth login"):
        open_source(data)


def test_a_mistyped_path_is_not_looked_up_on_the_hub(monkeypatch):
    asked = []
    with serving(lambda request: asked.append(request.path) or (404, {}, b"")) as address:
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(UserError, match=r"dta/photos does not exist.*hf:dta/photos"):
            open_source("dta/photos")
    assert not asked


def test_a_hub_that_never_answers_leaves_the_cache_and_libraries_keep_quiet(
    monkeypatch, tmp_path, caplog, recwarn
):
    model = {"refs/main": "1" * 40, f"snapshots/{'1' * 40}/weights.bin": "cached"}
    write(tmp_path / "models--a--b", model)
    monkeypatch.setattr(our_hub, "_PATIENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path)}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        with our_hub.fetching("a/b", "model"):
            assert constants.is_offline_mode()
            warnings.warn("an argument is deprecated", FutureWarning, stacklevel=1)
            logging.getLogger("any.library").warning("install accelerate")
        assert our_hub.fetch_file("a/b", "weights.bin").read_text() == "cached"
    assert not (constants.is_offline_mode() or caplog.records or recwarn.list)


@pytest.mark.parametrize("data", ["hf:a/b@v1:en", "hf:a/b:en@v1"])
def test_a_data_sets_revision_reaches_the_library(hub, monkeypatch, data):
    def load_dataset(name, config, revision):
        raise ValueError(f"asked for {name} {config} {revision}")

    monkeypatch.setattr(pytest.importorskip("datasets"), "load_dataset", load_dataset)
    with pytest.raises(UserError, match="asked for a/b en v1"):
        open_source(data)
