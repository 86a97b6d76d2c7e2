"""Data as people have it, mostly after public bug reports: read rightly, or refused clearly."""

import gzip
import io
import json
import zipfile

import pytest
from source_files import level, notes, pairs, picture, samples, tar, write

from gencore.data import BadSample, DataOptions, open_source
from gencore.errors import UserError

CAPTIONED = ("image", "caption")


def images(names):
    return {name: picture(number) for number, name in enumerate(names.split())}


def classes_of(source):
    return [None if s.label is None else source.classes[s.label] for s in samples(source)]


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def parquet(**columns):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    writer.write_table(arrow.table(columns), file := io.BytesIO())
    return file.getvalue()


NVIDIA = images("00000/img00000000.png 00000/img00000001.png 00001/img00001000.png")
NVIDIA["dataset.json"] = json.dumps({"labels": [[n, 2 - k] for k, n in enumerate(NVIDIA)]})


@pytest.mark.parametrize(
    ("files", "data"),
    [
        (NVIDIA, ""),
        ({"set.zip": zipped(NVIDIA)}, "/set.zip"),
        ({"set.zip": zipped(NVIDIA, zipfile.ZIP_STORED)}, ""),
    ],
)
def test_nvidias_dataset_json(tmp_path, files, data):
    source = open_source(write(tmp_path, files) + data, need=("image", "label"))
    assert [(level(s), s.label) for s in samples(source)] == [(0, 2), (1, 1), (2, 0)]
    assert (source.inventory.class_count, notes(source)) == (3, "")
    assert "caption" not in source.fields


def test_a_damaged_member_of_a_zip_is_skipped(tmp_path):
    content = zipped(images("a.png b.png"), zipfile.ZIP_STORED).replace(b"IEND", b"iend", 1)
    source = open_source(write(tmp_path, {"a.zip": content}))
    with pytest.raises(BadSample, match="damaged"):
        source[0]
    assert level(source[1]) == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("00000/00003.png 01000/01000.png 02000/02999.png", None),
        ("00000/img00000007.png 00001/img00001007.png", None),
        ("00000/00000_00029.ppm 00001/00000_00029.ppm", ["00000", "00001"]),  # GTSRB's classes
        ("0-999/a.png 1000-1999/b.png", None),
        ("part_01/a.png part_02/a.png", None),
        ("0-9/a.png 10-19/b.png", ["0-9", "10-19"]),
        ("2019/1.png 2020/2.png", ["2019", "2020"]),
        ("10/a.png 2/a.png 1/a.png", ["1", "2", "10"]),
        ("20_zqx-dog/a.png 5_sketch/a.png 3_sketch/b.png", ["sketch", "zqx-dog"]),
        ("img/20_zqx-dog/a.png", ["zqx-dog"]),
        ("0_zebra/a.png 1_ant/a.png", ["zebra", "ant"]),
        ("2023_summer/a.png 2024_summer/a.png", ["2023_summer", "2024_summer"]),
        ("logo.png set/images/cat/a.png set/images/dog/a.png", ["cat", "dog"]),
        ("train/a.png truck/a.png", ["train", "truck"]),
        ("train_station/a.png test_tube/a.png", ["test_tube", "train_station"]),
        ("mask/1.png no_mask/1.png", ["mask", "no_mask"]),
        ("normal/1.png pneumonia/1.png", ["normal", "pneumonia"]),
    ],
)
def test_folders_as_classes(tmp_path, names, expected):
    source = open_source(write(tmp_path, images(names)))
    assert (list(source.classes) or None, len(source)) == (expected, len(names.split()))
    assert source.split is None


@pytest.mark.parametrize(
    ("train", "held_out", "classes"),
    [
        ("cat/train/a.png dog/train/a.png", "cat/test/a.png dog/test/a.png", ["cat", "dog"]),
        ("images/train/a.png", "images/val/a.png", []),
        ("a/b/Train/cat/a.png a/b/Train/dog/a.png", "a/b/Valid/dog/a.png", ["cat", "dog"]),
        ("seg_train/seg_train/cat/a.png", "seg_test/seg_test/cat/a.png", []),
        ("trainA/a.png trainB/a.png", "testA/a.png", ["A", "B"]),
        ("a/train_1.png b/train_2.png", "b/test_1.png", ["a", "b"]),
        ("training_set/a.png", "test_set/a.png", []),
        ("cat/a.png dog/a.png", "test/dog/a.png", ["cat", "dog"]),
        ("train/cat/a.png train/dog/a.png", "test/unknown/a.png", ["cat", "dog"]),
        ("train/train/a.png", "train/val/a.png", []),
    ],
)
@pytest.mark.parametrize("pack", [None, "zip", "tar"])
def test_splits_at_any_depth(tmp_path, train, held_out, classes, pack):
    files, count = images(f"{train} {held_out}"), len(train.split())
    packed = {"zip": zipped(files), "tar": tar(files.items())}
    root = write(tmp_path, {f"0.{pack}": packed[pack]} if pack else files)
    first, second = open_source(root), open_source(root, split="held_out")
    assert [level(s) for s in samples(first)] == list(range(count))
    assert [level(s) for s in samples(second)] == list(range(count, len(files)))
    assert list(first.classes) == list(second.classes) == classes


def test_each_split_may_be_of_its_own_kind(tmp_path):
    files = {"train/0.tar": tar(pairs([7]))} | images("val/a.png val/b.png val/c.png extra/a.png")
    root = write(tmp_path / "test", files)
    assert [len(open_source(root, split=split)) for split in ("train", "held_out")] == [1, 3]


def test_a_table_named_after_a_split_means_that_splits_images(tmp_path):
    files = images("train/1.jpg train/2.jpg test/1.jpg")
    root = write(tmp_path, files | {"trainLabels.csv": "id,label\n1,frog\n2,cat"})
    assert classes_of(open_source(root)) == ["frog", "cat"]


def test_a_splits_own_folder_reads_like_its_root(tmp_path):
    files = images("seg_train/cat/a.png seg_train/dog/a.png seg_test/dog/a.png")
    root = write(tmp_path, files | {"notes.csv": "x"})
    whole, own = open_source(root, split="held_out"), open_source(f"{root}/seg_test")
    assert (own.split, classes_of(own), own.fingerprint) == ("test", ["dog"], whole.fingerprint)


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "file_name,text,split\na.png,x,train\nb.png,y,val\n"},
        {"train.csv": "image,caption\na.png,x\n", "val.csv": "image,caption\nb.png,y\n"},
    ],
)
def test_splits_that_only_tables_tell(tmp_path, tables):
    root = write(tmp_path, images("a.png b.png") | tables)
    found = [samples(open_source(root, split=split)) for split in ("train", "held_out")]
    assert [[s.captions for s in split] for split in found] == [[("x",)], [("y",)]]


def test_splits_of_shards_and_of_rows(tmp_path):
    shards = {"x/train/0.tar": tar(pairs([0])), "x/val/0.tar": tar(pairs([1]))}
    root = write(tmp_path / "tars", shards)
    for data in (root, f"{root}/x/*/*.tar"):
        assert [level(s) for s in samples(open_source(data))] == [0]
    table = parquet(image=[picture(0), picture(1)], split=["test", "train"])
    assert [
        level(s) for s in samples(open_source(write(tmp_path / "p", {"0.parquet": table})))
    ] == [1]


@pytest.mark.parametrize(
    "name", ["{}/train-00000-of-00001.parquet", "data/{}/train/0.parquet", "{}-train.parquet"]
)
def test_configurations_are_never_merged(tmp_path, name):
    files = {name.format(c): parquet(image=[picture()]) for c in ("en", "fr")}
    with pytest.raises(UserError, match=r"configurations: .*en, .*fr"):
        open_source(write(tmp_path, files))
    assert len(open_source(f"{tmp_path}/{name.format('*')}")) == 2


def test_configurations_that_only_the_readme_tells(tmp_path):
    readme = "---\nconfigs:\n- config_name: day\n- config_name: 'night'\n---\n"
    with pytest.raises(UserError, match="configurations: day, night"):
        open_source(write(tmp_path, images("day/a.png night/a.png") | {"README.md": readme}))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("captions.txt", "image,caption\n1_a.jpg,a red kite\n2_b.jpg,a tall fir"),
        (
            "results.csv",
            "image_name| comment_number| comment\n1_a.jpg| 0| a red kite\n2_b.jpg| 0| a tall fir",
        ),
        (
            "notes/mine.tsv",
            "Foto\tJahr\tBeschreibung\n1_a.jpg\t1\ta red kite\n2_b.jpg\t2\ta tall fir",
        ),
        ("sheet.csv", "My photos;;\n\nphoto;words;\n1_a.jpg;a red kite;\n2_b.jpg;a tall fir;"),
        ("rows.jsonl", '{"id": "1_a", "alt": "a red kite"}\n{"id": "2_b", "alt": "a tall fir"}'),
        (
            "rows.json",
            json.dumps(
                [
                    {"img": "C:\\x\\1_a.jpg", "text": "a red kite"},
                    {"img": "Images/2_b.jpg", "text": "a tall fir"},
                ]
            ),
        ),
        ("metadata.parquet", None),
    ],
)
def test_a_caption_table_is_found_by_itself(tmp_path, name, content):
    files, texts = images("Images/1_a.jpg Images/2_b.jpg"), ["a red kite", "a tall fir"]
    root = write(tmp_path, files | {name: content or parquet(file_name=[*files], text=texts)})
    for data in [root] if "/" in name else [root, f"{root}/{name}"]:
        source = open_source(data, need=CAPTIONED)
        assert [s.captions for s in samples(source)] == [(text,) for text in texts]
        assert name in source.inventory.captions_from and notes(source) == ""


def test_a_flag_chooses_among_tables_and_columns(tmp_path):
    tables = {f"{c}.csv": f"image,caption,breed\na.png,{c},pug" for c in ("en", "fr")}
    root = write(tmp_path / "data", images("a.png") | tables)
    with pytest.raises(UserError, match=r"has no caption.*en\.csv, fr\.csv.*--source\.table"):
        open_source(root, need=CAPTIONED)
    source = open_source(root, DataOptions(table="fr.csv", label_column="breed"))
    assert (source[0].captions, classes_of(source)) == (("fr",), ["pug"])
    outside = write(tmp_path, {"de.csv": "image,caption\na.png,de"}) + "/de.csv"
    assert open_source(root, DataOptions(table=outside))[0].captions == ("de",)
    with pytest.raises(UserError, match=r"Its tables: en\.csv, fr\.csv"):
        open_source(root, DataOptions(table="it.csv"))


def test_a_refusal_names_the_files_that_might_hold_captions(tmp_path):
    karpathy = json.dumps({"images": [{"filename": "a.jpg", "sentences": [{"raw": "x"}]}]})
    root = write(
        tmp_path, images("train2014/a.jpg val2014/b.jpg") | {"dataset_coco.json": karpathy}
    )
    for field in ("caption", "label"):
        with pytest.raises(UserError, match=r"dataset_coco\.json"):
            open_source(root, need=("image", field))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('file_name\ttext\na.png\t"open\nb.png\tthen\nc.png\t12"\n', ['"open', "then", '12"']),
        ('text\tfile_name\n"open\ta.png\nthen\tb.png\n12"\tc.png\n', ['"open', "then", '12"']),
        (
            'file_name\ttext\na.png\t"Hi" I said\nb.png\t"x\ny"\nc.png\t\n',
            ['"Hi" I said', "x\ny", ""],
        ),
        ('text,file_name\n"x, y\nz",a.png\n"12""",b.png\n,c.png\n', ["x, y\nz", '12"', ""]),
    ],
)
def test_a_stray_quote_swallows_no_rows(tmp_path, table, expected):
    source = open_source(write(tmp_path, images("a.png b.png c.png") | {"metadata.tsv": table}))
    assert [s.captions[0] for s in samples(source)] == expected


def test_a_stray_quote_in_a_csv_is_refused_at_its_line(tmp_path):
    table = 'file_name,text\na.png,"open\nb.png,then\nc.png,12"\n'
    with pytest.raises(UserError, match=r"line 2.*quote is never closed"):
        open_source(write(tmp_path, images("a.png b.png c.png") | {"metadata.csv": table}))


@pytest.mark.parametrize("cell", [{"caption": "x", "cls": 3}, '{"caption": "x", "cls": 3}'])
def test_captions_under_a_json_column(tmp_path, cell):
    root = write(tmp_path, {"0.parquet": parquet(png=[picture()], json=[cell])})
    [sample] = samples(open_source(root, need=("image", "caption", "label")))
    assert (sample.captions, sample.label) == (("x",), 3)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("n01.tar n02.tar", ["n01", "n02"]),
        ("dog.tar.gz cat.tar.gz", ["cat", "dog"]),
        ("train.tar train-more.tar val.tar", []),
        ("shard-0.tar shard-1.tar", []),
        ("part_aa.tar part_ab.tar", []),
    ],
)
def test_a_tar_for_each_class(tmp_path, names, expected):
    pack = gzip.compress if ".gz" in names else bytes
    files = {name: pack(tar(images("a.JPEG b.JPEG").items())) for name in names.split()}
    source = open_source(write(tmp_path, files), need=CAPTIONED if expected else ["image"])
    last = list(source.read(1))[-1] if ".gz" in names else source[3]
    assert (list(source.classes), last.label) == (expected, 1 if expected else None)


@pytest.mark.parametrize(
    ("stems", "pack"),
    [
        (["Shot at 10.15.07", "Shot at 10.16.07"], bytes),
        (["cat.0", "cat.1"], gzip.compress),
        (["a_jpg.rf.3fa9c0", "a_jpg.rf.77b0e1"], gzip.compress),
        (["john.smith", "john.doe"], bytes),
    ],
)
def test_names_with_several_dots_in_a_tar(tmp_path, stems, pack):
    members = [
        m for n, s in enumerate(stems) for m in [(f"{s}.png", picture(n)), (f"{s}.cls", b"%d" % n)]
    ]
    source = open_source(write(tmp_path, {"0.tar": pack(tar(members))}))
    found = samples(source) if pack is bytes else list(source.read(0))
    assert [(level(s), s.label) for s in found] == [(0, 0), (1, 1)]


@pytest.mark.parametrize("fields", [("left.png", "right.png"), ("0.png", "1.png")])
def test_webdatasets_dotted_fields_stay_one_sample(tmp_path, fields):
    members = [(f"{key}.{field}", picture()) for key in "ab" for field in (*fields, "txt")]
    source = open_source(write(tmp_path, {"0.tar": tar(members)}), need=CAPTIONED)
    assert [set(s.members) for s in samples(source)] == [{*fields, "txt"}] * 2
    assert f"another image or a mask, .{fields[1]}, which is not read (2)" in notes(source)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"all.tar": tar([("n01.tar", tar(pairs([0])))])}, "more tars. Unpack"),
        ({"0.tgz": gzip.compress(tar(images("x/train/a.png x/val/a.png").items()))}, "Unpack"),
        ({f"{n}.tar": tar(images("train/a.png val/a.png").items()) for n in "01"}, "train, val"),
        ({"a.zip": zipped({"0.tar": tar(pairs([0]))})}, "Unpack"),
        ({"a.zip": "PK"}, "not a whole zip"),
        ({"cifar-10-batches-py/data_batch_1": ""}, "torchvision:CIFAR10:/"),
        ({"features/0.npy": "", "labels/0.npy": ""}, r"found: \.npy files"),
    ],
)
def test_what_cannot_be_read_is_refused_with_a_way_out(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, files), need=())


def test_linked_class_folders(tmp_path):
    write(tmp_path / "store", images("kite/a.png door/a.png"))
    (tmp_path / "subset").mkdir()
    for name in ("kite", "door"):
        (tmp_path / "subset" / name).symlink_to(tmp_path / "store" / name)
    assert classes_of(open_source(f"{tmp_path}/subset")) == ["door", "kite"]


def test_the_fingerprint_does_not_depend_on_what_lies_around_the_images(tmp_path):
    fingerprints = {open_source(write(tmp_path, images("set/cat/a.png set/dog/a.png"))).fingerprint}
    (tmp_path / "runs" / "new").mkdir(parents=True)
    for more in ({}, {"runs/new/config.yaml": "", "runs/new/metrics.jsonl": ""}, {"todo.doc": ""}):
        fingerprints.add(open_source(write(tmp_path, more)).fingerprint)
    assert fingerprints == {open_source(f"{tmp_path}/set").fingerprint}


@pytest.mark.parametrize(
    "table",
    ["image,label\ncat/a.png,dog", "image,pred_class\ncat/a.png,x\ncat/b.png,y\ndog/c.png,x"],
)
def test_a_list_of_odd_images_or_predictions_leaves_the_class_folders(tmp_path, table):
    source = open_source(
        write(tmp_path, images("cat/a.png cat/b.png dog/c.png") | {"x.csv": table})
    )
    assert classes_of(source) == ["cat", "cat", "dog"] and "x.csv" in notes(source)


@pytest.mark.parametrize("place", ["run/", "runs/first/", ""])
def test_a_run_inside_the_data_is_not_data(tmp_path, place):
    before = open_source(write(tmp_path, images("cat/a.png dog/a.png")))
    run = {"config.yaml": "", "metrics.jsonl": "", "samples/step-1.png": picture()}
    after = open_source(write(tmp_path, {place + name: run[name] for name in run}))
    assert (after.fingerprint, after.classes) == (before.fingerprint, ["cat", "dog"])
    assert notes(after).count("\n") == 0 and "holds a run" in notes(after)
