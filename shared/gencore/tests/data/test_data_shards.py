import gzip
import http.server
import io
import os
import pickle
import tarfile
import threading

import pytest
from source_files import level, notes, pairs, picture, samples, tar, write

from gencore.data import BadSample, BrokenShard, DataOptions, open_source
from gencore.data.formats import records, tar_streamed
from gencore.errors import UserError

CAPTIONED = ("image", "caption")
SHARD = tar(pairs(range(5)))


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr(tar_streamed, "RETRY_DELAYS", (0, 0))


def until_broken(source, match):
    levels = []
    with pytest.raises(BrokenShard, match=match):
        for sample in source.read(0):
            levels.append(level(sample))
    return levels


@pytest.mark.parametrize("pattern", ["", "/*", "/{0..2}.tar", "/{0,1,2}.t?r"])
def test_local_shards_are_indexed(tmp_path, pattern):
    apart = sorted(pairs([2, 3]), key=lambda member: member[0][-3:])
    hidden = [("._0.png", b"x"), ("__MACOSX/0.png", b"x")]
    files = {"0.tar": tar(hidden + pairs([0, 1])), "1.tar": tar([]), "2.tar": tar(apart)}
    root = write(tmp_path / "my {shards} [1]", {**files, "0.parquet": b"", "0_stats.json": "{}"})
    source = pickle.loads(pickle.dumps(open_source(root + pattern, need=CAPTIONED)))
    assert [(level(s), *s.captions) for s in samples(source)] == [(n, f"c{n}") for n in range(4)]
    assert source.key(2) == "2.tar/2"


@pytest.mark.parametrize("cut", [4096, 4100, 4620, 5120, 5200, 5633])
def test_a_cut_shard_keeps_its_whole_samples(tmp_path, cut):
    write(tmp_path, {"a.tar": SHARD[:cut]})
    assert [level(s) for s in samples(open_source(str(tmp_path), need=CAPTIONED))] == [0, 1]
    assert "a.tar is damaged" in notes(open_source(str(tmp_path)))
    stream = open_source(f"pipe:cat {tmp_path}/a.tar", need=CAPTIONED)
    assert until_broken(stream, "a.tar") == [0, 1]


def test_raw_members_arrive_as_bytes(tmp_path):
    root = write(tmp_path, {"a.tar": tar([("0.latent.npy", b"raw"), ("0.cls", b"7\n")])})
    [sample] = samples(open_source(root, need=("label", "latent")))
    assert (sample.label, sample.members["latent.npy"]) == (7, b"raw")
    for data in [root, f"pipe:cat {root}/a.tar"]:
        with pytest.raises(UserError, match=r"no caption\. Its samples hold: cls, label, latent"):
            open_source(data, need=("caption",))


def test_bad_samples_leave_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_MEMBER_BYTES", 1000)
    members = [*pairs([0]), ("1.png", picture()), ("2.png", bytes(1001)), ("3.json", b"{")]
    shard = tar(members + pairs([4]))
    write(tmp_path, {"a.tar": shard, "b.tar.gz": gzip.compress(shard)})
    indexed = open_source(f"{tmp_path}/a.tar", need=CAPTIONED)
    streamed = list(open_source(f"{tmp_path}/b.tar.gz", need=CAPTIONED).read(0))
    for index, reason in [(1, "no caption"), (2, "larger than"), (3, "not valid JSON")]:
        with pytest.raises(BadSample, match=reason):
            indexed[index]
        assert reason in str(streamed[index][1])
    assert level(indexed[4]) == level(streamed[4]) == 4


def test_a_stream_with_members_apart_names_the_cause(tmp_path):
    apart = sorted(pairs([2, 3]), key=lambda member: member[0][-3:])
    with pytest.raises(UserError, match="must be neighbours"):
        open_source(write(tmp_path, {"a.tgz": gzip.compress(tar(apart))}), need=CAPTIONED)


def test_a_dropped_connection_goes_on_after_the_samples_given():
    cuts = [len(SHARD), 3000, 7000, 100, len(SHARD)]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/0.tar" else 404)
            self.send_header("Content-Length", str(len(SHARD)))
            self.end_headers()
            if self.path == "/0.tar":
                self.wfile.write(SHARD[: cuts.pop(0)])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}/{{0..1}}.tar"
            source = open_source(address, DataOptions(plain_images=True), quiet=True)  # no look
            assert [level(sample) for sample in source.read(0)] == [0, 1, 2, 3, 4]
            assert not cuts
            with pytest.raises(BrokenShard, match="404"):
                next(source.read(1))
        finally:
            server.shutdown()


def test_a_command_that_fails_late_or_at_once(tmp_path):
    write(tmp_path, {"a.tar": SHARD})
    source = open_source(f"pipe:cat {tmp_path}/a.tar; echo denied >&2; exit 3")
    assert until_broken(source, "status 3: denied") == [0, 1, 2, 3, 4]
    with pytest.raises(UserError, match=r"status 1.*b\.tar"):
        open_source(f"pipe:cat {tmp_path}/b.tar")


def test_a_command_that_stalls_is_given_up():
    with pytest.raises(UserError, match="sent nothing"):
        open_source("pipe:sleep 60", DataOptions(stream_timeout=0.05))


def test_a_command_has_its_own_session_and_is_reaped(tmp_path):
    write(tmp_path, {"a.tar": tar(pairs(range(600)))})  # more than a look at the data reads
    command = f"pipe:echo $$ > {tmp_path}/pid; cat {tmp_path}/a.tar; sleep 60"
    stream = open_source(command, quiet=True).read(0)
    next(stream)
    pid = int((tmp_path / "pid").read_text())
    assert os.getsid(pid) == pid
    stream.close()
    with pytest.raises(ProcessLookupError):
        os.getsid(pid)


def test_large_patterns(tmp_path):
    write(tmp_path, {"000000.tar": SHARD})
    assert len(open_source(f"pipe:cat {tmp_path}/{{000000..534274}}.tar").shards) == 534_275
    for pattern in ["{0..99999999999}", "{0..1999}{a,{0..999}}", "{a,b}" * 30]:
        with pytest.raises(UserError, match="2,000,000 shards"):
            open_source(f"{tmp_path}/{pattern}.tar")
    with pytest.raises(UserError, match="No file matches"):
        open_source(f"{tmp_path}/{{0..3}}.tar")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_packed_folder_is_pointed_out(tmp_path, pack):
    flat, deep = (
        open_source(write(tmp_path / str(n), {"a.tar": pack(tar([(name, picture())]))}))
        for n, name in enumerate(["0.png", "pets/cat/0.png"])
    )
    assert not notes(flat) and "Unpack it" in notes(deep)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_tar_format_with_long_and_accented_names(tmp_path, format):
    names = ["./a", "b", "é", "d" * 90 + "/" + "e" * 90, "f"]
    with tarfile.open(tmp_path / "a.tar", "w", format=format) as archive:
        for number, name in enumerate(names):
            info = tarfile.TarInfo(f"{name}.png")
            info.size, info.mtime = len(picture(number)), 1.5
            archive.addfile(info, io.BytesIO(picture(number)))
    found = [(sample.key, level(sample)) for sample in samples(open_source(str(tmp_path)))]
    assert found == [(f"a.tar/{name.removeprefix('./')}", n) for n, name in enumerate(names)]
