import io

import pytest
import torch
from PIL import Image

from gencore.editing import as_tensor
from gencore.evaluation import CopySearch
from gencore.pictures import to_picture
from gencore.processes import World


def pictures(count, seed):
    """Smooth, and each unlike the others."""
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, 48, mode="bilinear")


def scores(samples, training, held_out=()):
    search = CopySearch(World())
    search.add(samples)
    found = search.compare(lambda: training.split(7), held_out)
    return found and found.scores


@pytest.mark.parametrize("count", [2, 40])
def test_noisy_and_mirrored_copies_are_found_and_new_pictures_are_not(count):
    torch.manual_seed(0)
    training = pictures(count, seed=0)
    copies = [training[:1] + 0.02 * torch.randn(1, 3, 48, 48), training[-1:].flip(3)]
    samples = torch.cat([*copies, pictures(5, seed=1), torch.rand(1, 3, 48, 48)])
    assert scores(samples, training, [pictures(50, seed=2)]) == {
        "copied_share": 2 / 8,
        "copied_share_real": 0,
        "searched_count": count,
    }


def test_a_training_image_that_is_there_twice_hides_no_copy():
    training = pictures(3, seed=0)
    doubled = torch.cat([training, training, training.flip(3)])
    assert scores(training + 0.02, doubled)["copied_share"] == 1
    assert scores(training, training[:1]) is None


def test_neither_many_twins_nor_a_jpeg_hide_a_copy():
    training = pictures(6, seed=0)
    resaved = []
    for image in training:
        to_picture(image).save(file := io.BytesIO(), "JPEG", quality=60)
        resaved.append(as_tensor(Image.open(file)) / 255)
    samples = torch.cat([training + 0.03, pictures(6, seed=1)])
    for twins in (torch.stack(resaved), training.repeat(17, 1, 1, 1)):
        assert scores(samples, torch.cat([training, twins]))["copied_share"] == 0.5


def test_held_out_images_that_resemble_training_ones_make_the_rule_stricter():
    training = pictures(10, seed=0)
    similar = training + 0.25 * (pictures(10, seed=1) - 0.5)
    assert scores(similar, training)["copied_share"] == 1
    assert scores(similar, training, [similar])["copied_share"] <= 0.1
    assert scores(training, training, [similar])["copied_share"] == 1


def test_held_out_copies_of_training_images_do_not_blind_the_rule():
    training = pictures(10, seed=0)
    similar = training + 0.25 * (pictures(10, seed=1) - 0.5)
    held_out = [training[:3] + 0.004, pictures(10, seed=2)]
    assert scores(similar, training, held_out)["copied_share"] == 1
