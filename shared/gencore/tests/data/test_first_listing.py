"""The frozen rules list what the first release listed, of which that release made the record."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import pytest

from gencore.data import DataOptions, IndexedSource, open_source
from gencore.migrations.first_listing import with_first_rules

RECORD = Path(__file__).with_name("listed-by-0.1.0.json")
PIXEL = "P3 1 1 255 0 0 0 "  # An encoder's bytes, and so the fingerprint, could change with Pillow.


def images(names):
    return dict.fromkeys(names.split(), PIXEL)


def tar(files):
    with tarfile.open(
        fileobj=(file := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT
    ) as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return file.getvalue()


NVIDIA = images("00000/img00000000.ppm 00001/img00001000.ppm")
DOTTED = tar(images("a.1.ppm a.2.ppm b.ppm"))
CHANGED = {
    "nested splits": images("cat/train/a.ppm cat/test/b.ppm dog/train/c.ppm dog/test/d.ppm"),
    "yolo": images("images/train/a.ppm images/val/b.ppm") | {"labels/train/a.txt": "0"},
    "dataset.json": NVIDIA | {"dataset.json": json.dumps({"labels": [[n, 7] for n in NVIDIA]})},
    "numbers": images("1/a.ppm 2/a.ppm 10/a.ppm"),
    "repeats": images("20_dog/a.ppm 5_sketch/a.ppm"),
    "masks": images("images/a.ppm masks/a.ppm"),
    "other table": images("a.ppm") | {"captions.csv": "image,caption\na.ppm,x"},
    "stray quote": images("a.ppm b.ppm") | {"metadata.tsv": 'file\ttext\na.ppm\t"x\nb.ppm\ty\n'},
    "class tars": {name: tar(images("a.ppm")) for name in ("cat.tar", "dog.tar")},
    "dotted": {"0.tar": DOTTED},
    "dotted stream": {"0.tar.gz": gzip.compress(DOTTED, 0, mtime=0)},
    "configurations": {f"{c}/train-0.tar": tar(images("a.ppm")) for c in ("en", "fr")},
}
UNCHANGED = {
    "classes": images("x/train/cat/a.ppm x/train/dog/a.ppm x/val/dog/a.ppm")
    | {"x/train/cat/a.txt": "x"},
    "table": images("a.ppm b/c.ppm")
    | {"metadata.csv": "file,text,label\na.ppm,x,q\nc.ppm,y,p\nz.ppm,z,r"},
    "shards": {f"{s}-0.tar": tar(images("a.ppm") | {"a.txt": s}) for s in ("train", "val")},
}


def listed(folder, files, options=DataOptions()):  # noqa: B008
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = open_source(str(folder), options)
    found = (
        [source[n] for n in range(len(source))]
        if isinstance(source, IndexedSource)
        else source.read(0)
    )
    rows = [[s.key.removeprefix(f"{folder}/"), s.label, list(s.captions)] for s in found]
    return [source.fingerprint, source.split, list(source.classes), rows]


@pytest.mark.parametrize("case", CHANGED | UNCHANGED)
def test_the_first_rules_give_the_released_samples_labels_and_fingerprint(tmp_path, case):
    files = (CHANGED | UNCHANGED)[case]
    assert (
        listed(tmp_path, files, with_first_rules(DataOptions()))
        == json.loads(RECORD.read_text())[case]
    )


@pytest.mark.parametrize("case", UNCHANGED)
def test_what_was_read_rightly_keeps_its_fingerprint(tmp_path, case):
    assert listed(tmp_path, UNCHANGED[case]) == json.loads(RECORD.read_text())[case]


@pytest.mark.parametrize("case", sorted(CHANGED.keys() - {"configurations", "dotted stream"}))
def test_an_indexed_source_that_is_read_otherwise_has_another_fingerprint(tmp_path, case):
    now, before = listed(tmp_path, CHANGED[case]), json.loads(RECORD.read_text())[case]
    assert now[1:] != before[1:] and now[0] != before[0]
