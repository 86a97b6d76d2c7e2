"""What a dataset from Python may give as its items."""

import numpy as np
import pytest
import torch
from PIL import Image

from gencore import UserError
from gencore.data import BadSample, open_source, with_dataset
from gencore.settings import RunConfig


class Config(RunConfig):
    PRESETS = {"demo": {}, "small": {}}  # noqa: RUF012


PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
PIXELS[0, 0], PIXELS[0, 1] = 0, 255
PICTURE, PLANES = Image.fromarray(PIXELS), torch.from_numpy(PIXELS).permute(2, 0, 1)


def opened(dataset, **options):
    config = with_dataset(Config.create(), dataset)
    return open_source(config.data, config.source, **options)


def test_each_config_carries_its_own_dataset_and_stores_none():
    one, two = (with_dataset(Config.create(), [PICTURE] * n).resolved() for n in (1, 2))
    assert [len(open_source(c.data, c.source)) for c in (one, two)] == [1, 2]
    assert one == two and "source.dataset" not in one.flat()
    with pytest.raises(UserError, match="given its dataset in Python"):
        open_source(one.data)


@pytest.mark.parametrize(
    "image",
    [
        PICTURE,
        PICTURE.convert("RGBA"),
        PIXELS,
        PLANES,
        PLANES / 255,
        PLANES / 127.5 - 1,
        PLANES * 1.0,
    ],
)
def test_every_form_of_an_image_gives_the_same_pixels(image):
    assert np.array_equal(opened([image])[0].image(), PIXELS)


@pytest.mark.parametrize(
    ("item", "label", "captions"),
    [
        ((PICTURE, 3), 3, ()),
        ([PLANES, torch.tensor(3)], 3, ()),
        ((PICTURE, "a cat"), None, ("a cat",)),
        ((PICTURE, ["a cat", "a pet"], np.int64(3)), 3, ("a cat", "a pet")),
        ({"pixel_values": PLANES, "labels": 3}, 3, ()),
        ({"photo": PICTURE, "text": "a cat"}, None, ("a cat",)),
    ],
)
def test_labels_and_captions_are_found(item, label, captions):
    sample = opened([item])[0]
    assert (sample.label, sample.captions, sample.image().size) == (label, captions, (8, 6))


def test_the_range_is_the_datasets_and_not_each_pictures():
    bright = opened([PLANES / 127.5 - 1, torch.full((1, 6, 8), 0.5)])[1].image()
    assert np.all(np.asarray(bright) == 191)
    with pytest.raises(BadSample, match="do not run from 0 to 1"):
        opened([PLANES / 255, PLANES * torch.nan])[1].image()


def test_a_hugging_face_dataset_brings_its_classes_and_splits():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"img": [PICTURE] * 3, "label": ["dog", "cat", "dog"]})
    for dataset in (rows, rows.class_encode_column("label").with_format("torch")):
        source = opened(dataset)
        assert list(source.classes) == ["cat", "dog"]
        assert [(source[n].label, source[n].captions) for n in (0, 1)] == [
            (1, ("dog",)),
            (0, ("cat",)),
        ]
        assert np.array_equal(source[0].image(), PIXELS)
    both = datasets.DatasetDict(train=rows, test=rows.select([0]))
    assert [len(opened(both, split=split)) for split in ("train", "held_out")] == [3, 1]


def test_random_transforms_vary_by_draw_and_leave_the_global_generator_alone():
    class Random(list):
        def __getitem__(self, index):
            return torch.rand(3, 6, 8)

    source, before = opened(Random([0])), torch.get_rng_state()
    first, again, other = (source.draw(0, seed).image().tobytes() for seed in (1, 1, 2))
    assert first == again != other and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "empty"),
        (iter([PICTURE]), "length"),
        (torch.utils.data.DataLoader([PLANES]), "DataLoader"),
        ("photos", "path goes in the config"),
        ([{"text": "a cat"}], "no images"),
        ([(PLANES / 255 - 0.45) / 0.22], "normalisation"),
    ],
)
def test_what_is_no_dataset_of_images_is_refused(dataset, message):
    with pytest.raises(UserError, match=message):
        opened(dataset)


def test_a_dataset_beside_a_path_is_refused():
    with pytest.raises(UserError, match="Give one"):
        with_dataset(Config.create(data="photos"), [PICTURE])
