import pickle

import pytest
from source_files import level, picture, samples, write

from gencore.data import DataOptions, open_source
from gencore.data.formats import arrow_tables
from gencore.errors import UserError

arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


@pytest.mark.parametrize("copied", [False, True])
def test_img2dataset_parquet(tmp_path, monkeypatch, copied):
    monkeypatch.setenv("GENCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(arrow_tables, "MAX_IN_MEMORY_BYTES", 0 if copied else 1 << 20)
    columns = {
        "jpg": [picture(1), None, picture(3), picture(4)],
        "status": ["success", "failed_to_download", "success", "success"],
        "error_message": [None] * 4,
        "alt": ["a", None, None, None],
        "title": ["b", None, "c", None],
    }
    parquet.write_table(arrow.table(columns), tmp_path / "0.parquet", row_group_size=3)
    options = DataOptions(caption_column="alt, title")
    source = pickle.loads(pickle.dumps(open_source(f"{tmp_path}/0.parquet", options)))
    assert [(level(s), *s.captions) for s in samples(source)] == [(1, "a"), (3, "c"), (4, "")]
    assert len(list(tmp_path.glob("cache/*/*.arrow"))) == copied
    with pytest.raises(UserError, match=r"no caption under 'txt'.*alt"):
        open_source(f"{tmp_path}/0.parquet", DataOptions(caption_column="txt"), need=["caption"])


def test_named_labels_agree_between_splits(tmp_path):
    for split, labels in [("train", ["cat", "dog"]), ("test", ["dog"])]:
        table = arrow.table({"image": [picture()] * len(labels), "label": labels})
        parquet.write_table(table, tmp_path / f"{split}.parquet")
    source = open_source(str(tmp_path), split="held_out")
    assert (source.split, source[0].label, source[0].captions) == ("test", 1, ("dog",))


def test_a_damaged_table_is_named(tmp_path):
    with pytest.raises(UserError, match=r"a\.parquet cannot be read as a table"):
        open_source(write(tmp_path, {"a.parquet": "PAR1"}))


def test_hugging_face_layouts(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    label = datasets.ClassLabel(names=["zebra", "ant"])
    features = datasets.Features({"1600px": datasets.Image(), "label": label})
    splits = datasets.DatasetDict()
    for number, split in enumerate(["train", "validation"]):
        rows = {"1600px": [{"bytes": picture(number), "path": None}], "label": [number]}
        splits[split] = datasets.Dataset.from_dict(rows, features)
        splits[split].to_parquet(tmp_path / "repo" / "data" / f"{split}-00000-of-00001.parquet")
    splits.save_to_disk(tmp_path / "saved")
    for data in [f"{tmp_path}/saved", f"{tmp_path}/repo", f"hf:{tmp_path}/repo"]:
        assert open_source(data)[0].captions == ("zebra",)
        source = open_source(data, need=("image", "caption", "label"), split="held_out")
        assert (source.split, level(source[0]), source[0].captions) == ("validation", 1, ("ant",))


def test_a_saved_dataset_with_an_empty_or_damaged_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"image": [picture(3)]})
    datasets.DatasetDict(train=rows, test=rows.select([])).save_to_disk(tmp_path)
    for data in (tmp_path, tmp_path / "train"):
        assert [level(sample) for sample in samples(open_source(data))] == [3]
    with pytest.raises(UserError, match=r"empty|no samples"):
        open_source(tmp_path, split="held_out")
    with pytest.raises(UserError, match="damaged"):
        open_source(write(tmp_path, {"train/state.json": "{"}))
