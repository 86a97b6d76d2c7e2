import gzip
import json
import pickle
import shutil
import struct

import pytest
from source_files import level, notes, picture, samples, write

from gencore.data import BadSample, DataOptions, open_source
from gencore.errors import UserError

CAPTIONED = ("image", "caption")


def test_splits_share_their_classes(tmp_path):
    names = ["train/big_cat/a.png", "train/dog/a.png", "train/train/a.png", "test/dog/b.png"]
    root = write(tmp_path, dict.fromkeys(names, picture()))
    train = open_source(root, DataOptions(class_caption="a {}"), need=CAPTIONED)
    assert (train.split, train.classes) == ("train", ["big_cat", "dog", "train"])
    assert [s.captions for s in samples(train)] == [("a big cat",), ("a dog",), ("a train",)]
    for test in [
        open_source(root, split="held_out"),
        open_source(root, DataOptions(split="test")),
        open_source(f"{root}/test"),
    ]:
        assert (test.split, [s.label for s in samples(test)]) == ("test", [1])
    assert open_source(f"{root}/train", split="held_out").split == "train"
    with pytest.raises(UserError, match="one of: test, train"):
        open_source(root, DataOptions(split="extra"))


def test_a_subset_is_fixed_and_has_every_class(tmp_path):
    root = write(tmp_path, {f"{c}/{n}.png": b"" for c in "abcd" for n in range(10)})
    subset = open_source(root, DataOptions(max_samples=8))
    assert [s.label for s in samples(subset)] == [0, 0, 1, 1, 2, 2, 3, 3]
    again = open_source(root, DataOptions(max_samples=8))
    assert [s.key for s in samples(again)] == [subset.key(n) for n in range(8)]
    assert again.fingerprint == subset.fingerprint != open_source(root).fingerprint


def test_the_fingerprint_follows_the_samples_and_not_the_place(tmp_path):
    first = open_source(write(tmp_path / "a", {"x.png": picture(), "x.txt": "one"}))
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b {1,2} $(x) [y]")
    assert open_source(str(copy)).fingerprint == first.fingerprint
    assert open_source(write(copy, {"x.txt": "another"})).fingerprint != first.fingerprint


def test_numbered_shard_folders_are_not_classes(tmp_path):
    files = {f"0000{n}/0000{n}0000.jpg": picture() for n in range(2)}
    files |= {"00000/000000000.json": '{"caption": "c", "score": 1}', "00000.parquet": b""}
    source = open_source(write(tmp_path, files), need=CAPTIONED)
    assert not source.classes
    assert (source[0].captions, source[0].metadata["score"]) == (("c",), 1)
    with pytest.raises(BadSample, match="no caption"):
        source[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("csv", 'file_name,text,score\nsub/é.png,"café, 1",0.5\nb.png,,\n'),
        ("csv", "\ufeffFile Name;Text;score\r\nsub\\é.png;café, 1;0,5\r\n;;\r\nB.PNG;;\r\n"),
        ("csv", "sep=;\nfile_name;text;score\né.png;café, 1;0,5\nb.png".encode("cp1252")),
        ("csv", "file_name\ttext\tscore\ne\u0301.png\tcafé, 1\t0.5\nb.png".encode("utf-16")),
        (
            "jsonl",
            '\ufeff{"file_name": "./sub/é.png", "text": "café, 1", "score": 0.5}\r\n\r\n'
            '{"file_name": "b.png", "text": null}',
        ),
    ],
)
def test_metadata_as_people_save_it(tmp_path, name, content):
    files = {"sub/é.png": picture(9), "b.png": picture(), f"metadata.{name}": content}
    plain, accented = samples(open_source(write(tmp_path, files), need=CAPTIONED))
    assert (plain.captions, accented.captions) == (("",), ("café, 1",))
    assert (accented.metadata["score"], level(accented)) == (0.5, 9)


def test_half_of_an_emoji_in_a_caption_skips_only_its_sample(tmp_path):
    rows = [{"file_name": f"{n}.png", "text": text} for n, text in enumerate(["🙂", "\ud83d"])]
    files = {"0.png": picture(), "1.png": picture()}
    root = write(tmp_path, files | {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    source = open_source(root, need=CAPTIONED)
    assert source[0].captions == ("🙂",) and len(samples(open_source(root))) == 2
    with pytest.raises(BadSample, match="not valid Unicode"):
        source[1]


def test_rows_give_several_captions_and_named_classes(tmp_path):
    table = "file_name,caption,label\na.png,x,dog\na.png,y,dog\ngone.png,z,cat\n"
    source = open_source(write(tmp_path, {"a.png": picture(), "metadata.csv": table}))
    assert (source[0].captions, source.classes[source[0].label]) == (("x", "y"), "dog")
    assert "gone.png" in notes(source)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.doc": ""}, r"no images or shards \(found: .doc"),
        ({"a.png": ""}, "has no caption. Its samples hold: image"),
        ({"a.png": "", "metadata.csv": "file_name,text\na.png,x,y"}, "line 2.*more cells"),
        ({"a.png": "", "metadata.csv": 'file_name,text\na.png,"x\nb.png,y'}, "double quotes"),
        ({"a.png": "", "metadata.csv": "a.png,x"}, "header row"),
        ({"a.png": "", "metadata.jsonl": '{"file_name": '}, "line 1, is not valid JSON"),
    ],
)
def test_unusable_folders_name_the_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, files), need=CAPTIONED)


def test_a_huge_table_is_refused_unread(tmp_path):
    write(tmp_path, {"a.png": picture()})
    with (tmp_path / "other.csv").open("wb") as file:
        file.truncate(20 * 10**9)
    assert "other.csv" in notes(open_source(tmp_path))
    (tmp_path / "other.csv").rename(tmp_path / "metadata.csv")
    with pytest.raises(UserError, match=r"metadata\.csv has 20 GB, and a table may have 2 GB"):
        open_source(tmp_path)


def test_coco(tmp_path):
    def annotations(*notes):
        return json.dumps({"images": [{"id": 7, "file_name": "a.jpg"}], "annotations": notes})

    captions = [{"image_id": 7, "caption": f"c{n} "} for n in range(5)]
    box = {"image_id": 7, "bbox": [0, 0, 1, 1]}
    files = {
        "train2017/a.jpg": picture(1),
        "val2017/a.jpg": picture(2),
        "annotations/captions_train2017.json": annotations(*captions),
        "annotations/instances_train2017.json": "not parsed until it is asked for",
        "annotations/instances_val2017.json": annotations(box),
    }
    root = write(tmp_path, files)
    train = pickle.loads(pickle.dumps(open_source(root, need=CAPTIONED)))
    assert (train.split, train[0].captions) == ("train2017", ("c0", "c1", "c2", "c3", "c4"))
    for held_out in [open_source(root, split="held_out"), open_source(f"{root}/val2017")]:
        assert (level(held_out[0]), held_out[0].members["annotations"]) == (2, [box])
    with pytest.raises(UserError, match="no caption"):
        open_source(root, need=CAPTIONED, split="held_out")


def idx_files(folder, pack=bytes, suffix=""):
    for split, label in [("train", 1), ("t10k", 9)]:
        images = struct.pack(">4I", 0x803, 1, 2, 2) + bytes([label] * 4)
        labels = struct.pack(">2IB", 0x801, 1, label)
        files = {"images-idx3": images, "labels-idx1": labels}
        write(folder, {f"{split}-{n}-ubyte{suffix}": pack(data) for n, data in files.items()})
    return str(folder)


def test_idx_files(tmp_path):
    root = idx_files(tmp_path / "fashion-mnist", gzip.compress, ".gz")
    [sample] = samples(open_source(root, split="held_out"))
    assert (level(sample), sample.label, sample.captions) == (9, 9, ("Ankle boot",))


def test_torchvision_sets(tmp_path):
    pytest.importorskip("torchvision")
    idx_files(tmp_path / "FashionMNIST" / "raw")
    source = pickle.loads(pickle.dumps(open_source(f"torchvision:fashion-mnist:{tmp_path}")))
    assert (source.split, level(source[0]), source[0].captions) == ("train", 1, ("Trouser",))
    with pytest.raises(UserError, match="Choose from CIFAR10"):
        open_source("torchvision:CIFAR11")
