import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gencore.demo import CAPTIONS, CLASSES, Scenes, judge, oracle_accuracy
from gencore.errors import UserError


def draw(size=16, count=720, split="held_out", seed=0):
    samples = list(Scenes(size, count=count, split=split, seed=seed))
    images = torch.from_numpy(np.stack([sample.image() for sample in samples]))
    masks = torch.from_numpy(np.stack([sample.members["mask"] for sample in samples]))
    return images.permute(0, 3, 1, 2) / 255, masks[:, None].float(), samples


def captions_of(samples):
    return [sample.captions[0] for sample in samples]


def blur(images, sigma):
    kernel = torch.exp(-(torch.arange(-6.0, 7) ** 2) / (2 * sigma**2))
    kernel = torch.outer(kernel, kernel) / kernel.sum() ** 2
    padded = F.pad(images, (6, 6, 6, 6), mode="replicate")
    return F.conv2d(padded, kernel.expand(images.shape[1], 1, -1, -1), groups=images.shape[1])


def repaint(images, masks, new_masks):
    def colour(where):
        return (images * where).sum((2, 3), keepdim=True) / where.sum((2, 3), keepdim=True)

    return torch.lerp(colour(1 - masks), colour(masks), new_masks)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_splits_share_out_the_captions():
    train, unseen, held_out = (
        set(captions_of(Scenes(count=720, split=split, seed=3)))
        for split in ("train", "unseen", "held_out")
    )
    assert held_out == set(CAPTIONS) == train | unseen
    assert (len(train), len(unseen), len(CAPTIONS)) == (648, 72, 720)
    for captions in (train, unseen):
        assert all(any(name in caption for caption in captions) for name in CLASSES)
        assert set(" ".join(captions).split()) == set(" ".join(CAPTIONS).split())


def test_samples_follow_from_seed_and_index():
    scenes = Scenes(seed=1)
    sample = scenes[5]
    assert pickle.loads(pickle.dumps(scenes))[5].image() == sample.image()
    assert Scenes(seed=2)[5].image() != sample.image()
    assert Scenes(seed=2).fingerprint != scenes.fingerprint
    assert scenes.classes[sample.label] in sample.captions[0]
    pixels, mask = np.asarray(sample.image()), sample.members["mask"]
    assert (mask.dtype, mask.shape) == (np.uint8, (32, 32))
    assert np.array_equal((pixels == pixels[mask == 1][0]).all(2), mask == 1)


def test_a_caption_has_many_pictures():
    scenes = Scenes(count=648 * 30)
    samples = [scenes[index] for index in range(0, len(scenes), 648)]
    assert len(set(captions_of(samples))) == 1
    assert len({sample.image().tobytes() for sample in samples}) == 30


@pytest.mark.parametrize("size", [16, 24, 32, 64])
def test_real_scenes_pass(size):
    images, _, samples = draw(size)
    assert oracle_accuracy(images) == 1
    assert oracle_accuracy(images, labels=torch.tensor([s.label for s in samples])) == 1
    assert oracle_accuracy((images * 255).round().byte(), captions=captions_of(samples)) == 1


@pytest.mark.parametrize("size", [16, 32])
def test_small_flaws_are_forgiven(size):
    images, masks, samples = draw(size)
    outline = F.max_pool2d(masks, 3, 1, 1) + F.max_pool2d(-masks, 3, 1, 1)
    picks = (outline * torch.rand_like(masks)).flatten(1).topk(3 * (size // 16) ** 2).indices
    flips = torch.zeros_like(masks).flatten(1).scatter(1, picks, 1).view_as(masks)
    flawed = {
        "noise": images + 0.06 * torch.randn_like(images),
        "tint": images + 0.2 * (torch.rand(len(images), 3, 1, 1) - 0.5),
        "soft edges": blur(images, size / 32),
        "ragged edges": repaint(images, masks, (masks - flips).abs()),
    }
    for name, pictures in flawed.items():
        assert oracle_accuracy(pictures, captions=captions_of(samples)) >= 0.97, name


@pytest.mark.parametrize("size", [16, 32])
def test_what_is_not_a_scene_fails(size):
    images, masks, samples = draw(size)
    field = blur(torch.randn_like(masks), size / 10)
    blobs = (field > field.flatten(1).quantile(0.78, dim=1).view(-1, 1, 1, 1)).float()
    corner = [n for n, text in enumerate(captions_of(samples)) if "small" in text and "top" in text]
    bad = {
        "noise": torch.rand_like(images),
        "heavy noise": images + size / 50 * torch.randn_like(images),
        "blur": blur(images, size / 13),
        "blank": repaint(images, masks, torch.zeros_like(masks)),
        "faint": repaint(images, masks, masks * 0.4),
        "blobs": repaint(images, masks, blobs),
        "two shapes": repaint(images, masks, masks.maximum(masks.flip(2, 3)))[corner],
        "two colours": torch.lerp(images, images.roll(1, 1).flip(2), masks.flip(2))[corner],
        "not a number": images.index_fill(2, torch.tensor([0]), torch.nan),
    }
    for name, pictures in bad.items():
        assert oracle_accuracy(pictures) <= 0.01, name


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("red", "magenta"),
        ("circle", "square"),
        ("cross", "triangle"),
        ("small", "large"),
        ("centre", "top left"),
        ("top right", "bottom right"),
        ("grey", "white"),
    ],
)
def test_one_wrong_attribute_fails(right, wrong):
    images, _, samples = draw()
    captions = captions_of(samples)
    verdicts = judge(images, captions=[text.replace(right, wrong) for text in captions])
    assert verdicts.tolist() == [right not in text for text in captions]


def test_labels_and_partial_captions_ask_only_for_what_they_name():
    images, _, samples = draw()
    assert judge(images, labels=[3] * 720).tolist() == [sample.label == 3 for sample in samples]
    expected = ["centre on a grey" in text for text in captions_of(samples)]
    assert judge(images, captions=["Center, on GRAY!"] * 720).tolist() == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scenes(8), "16 or more"),
        (lambda: Scenes(count=0), "at least 1"),
        (lambda: Scenes(split="test"), "held_out"),
        (lambda: judge(torch.zeros(1, 3, 8, 8)), "16 px"),
        (lambda: judge(torch.zeros(1, 3, 16, 16), captions=["a dog"]), "a dog"),
        (lambda: judge(torch.zeros(1, 3, 16, 16), captions=["red or blue"]), "one shape"),
        (lambda: judge(torch.zeros(1, 3, 16, 16), labels=[24]), "0 to 23"),
        (lambda: judge(torch.zeros(2, 3, 16, 16), labels=[0]), "2 images"),
        (lambda: oracle_accuracy(torch.zeros(0, 3, 16, 16)), "at least one"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()
