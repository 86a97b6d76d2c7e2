"""Each layout of images and masks, built here in miniature."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from tiny import metrics, save_image

from gencore import UserError
from gencore.data import BadSample, DataOptions
from vqvae_hpu import instance_colors
from vqvae_hpu.data.masks import PALETTE
from vqvae_hpu.data.open import open_dataset

COCO = Path(__file__).parents[4] / "shared" / "data" / "coco"
SIDE = 200


def box(left, top, right, bottom, side=SIDE):
    region = np.zeros((side, side), np.uint8, order="F")
    region[top:bottom, left:right] = 1
    counts = coco_mask.encode(region)["counts"].decode()
    return {"segmentation": {"size": [side, side], "counts": counts}, "area": int(region.sum())}


def polygon(left, top, right, bottom):
    corners = [left, top, right, top, right, bottom, left, bottom]
    return {"segmentation": [corners], "area": (right - left) * (bottom - top)}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_instances(file, folder, annotations, side=SIDE):
    save_image(folder / "a.jpg", np.zeros((SIDE, SIDE, 3)))
    record = {"id": 1, "file_name": "a.jpg", "width": side, "height": side}
    write_json(
        file, {"images": [record], "annotations": [a | {"image_id": 1} for a in annotations]}
    )


def opened(root, **options):
    return open_dataset(str(root), DataOptions(), 32, masks=True, **options)


def whole_mask(dataset, seed=0):
    rng = np.random.default_rng(seed)
    return np.asarray(dataset.transform.pictures(dataset.source[0], rng)[1])


def test_imagenet_s_pairs_by_name_and_trains_on_both_splits(imagenet_s):
    save_image(imagenet_s / "train-semi-segmentation" / "n00" / "!stray.png", np.zeros((9, 9, 3)))
    dataset = opened(imagenet_s)
    assert (len(dataset.source), len(opened(imagenet_s, held_out=True).source)) == (8, 4)
    for index in range(8):
        row = dataset.training_transform(flips=True)(
            dataset.source[index], np.random.default_rng(index)
        )
        assert np.abs(row["image"] / 255 - row["mask"] / 120).mean() < 0.02


def test_a_missing_or_misfit_mask_is_refused_before_training(imagenet_s, train, tmp_path):
    mask = imagenet_s / "validation-segmentation" / "n01" / "3.png"
    save_image(mask, np.zeros((30, 48, 3)))
    with pytest.raises(UserError, match=r"n01/3.JPEG.*48 × 30 px, but the image is 48 × 36"):
        train(data=imagenet_s, mask_mode="residual")
    mask.unlink()
    with pytest.raises(UserError, match=r"no .png file for n01/3.JPEG"):
        train(data=imagenet_s, mask_mode="residual")
    assert not (tmp_path / "run").exists()
    assert len(metrics(train(data=imagenet_s, max_steps=1))) == 1


def test_a_mask_turns_with_a_photograph_that_is_stored_sideways(imagenet_s):
    path = imagenet_s / "train-semi" / "n00" / "0.JPEG"
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(path, np.array(Image.open(path)), exif=exif)
    dataset = opened(imagenet_s)
    image, mask = dataset.transform.pictures(dataset.source[0], np.random.default_rng(0))
    assert image.size == (36, 48) and np.array_equal(np.asarray(image) > 127, np.asarray(mask) > 0)


def test_colours_repeat_after_150_regions():
    dots = torch.zeros(1, 320, 3, dtype=torch.uint8)
    dots[0, ::2, 0] = 1
    assert np.array_equal(instance_colors(dots)[0, ::2].flip(0), np.r_[PALETTE[1:], PALETTE[1:11]])
    assert not instance_colors(0 * dots).any()


@pytest.mark.parametrize("named", [False, True])
def test_coco_draws_polygons_and_run_lengths_from_the_bottom_up(tmp_path, named):
    uncompressed = {"segmentation": {"size": [SIDE] * 2, "counts": [36_000, 4000]}, "area": 4000}
    annotations = [polygon(0, 0, 60, 60), box(0, 130, 70, 200), uncompressed]
    annotations += [polygon(90, 0, 110, 20), box(80, 130, 150, 200) | {"iscrowd": 1}]
    file = tmp_path / "annotations" / "instances_train2017.json"
    write_instances(file, tmp_path / "train2017", annotations)
    dataset = opened(tmp_path / "train2017", annotations=str(file)) if named else opened(tmp_path)
    mask = whole_mask(dataset)
    found = [mask[y, x] for x, y in [(30, 160), (190, 100), (30, 30), (100, 10), (100, 160)]]
    assert np.array_equal(found, PALETTE[[1, 2, 3, 0, 0]])


def test_coco_refuses_resized_images_and_skips_broken_annotations(tmp_path):
    file = tmp_path / "annotations" / "instances_train2017.json"
    write_instances(file, tmp_path / "train2017", [polygon(0, 0, 60, 60)], side=400)
    with pytest.raises(UserError, match="400 × 400 px, but the image is 200 × 200"):
        opened(tmp_path)
    broken = box(0, 0, 99, 99)
    broken["segmentation"]["counts"] = "ooooo1oooo1"
    write_instances(tmp_path / "other.json", tmp_path / "train2017", [broken])
    with pytest.raises(BadSample, match="annotations cannot be read"):
        whole_mask(opened(tmp_path / "train2017", annotations=str(tmp_path / "other.json")))


def test_sa1b_gives_a_pixel_to_the_region_nearest_the_origin(tmp_path):
    regions = [box(100, 100, 200, 200), box(0, 0, 20, 20), box(50, 50, 120, 120)]
    for folder in ("sa_0", "sa_1"):
        save_image(tmp_path / folder / "a.jpg", np.zeros((SIDE, SIDE, 3)))
        write_json(tmp_path / folder / "a.json", {"annotations": regions})
    mask = whole_mask(opened(tmp_path))
    assert np.array_equal([mask[i, i] for i in (10, 30, 110, 150)], PALETTE[[0, 0, 1, 2]])


def test_entityseg_colours_by_cell_and_moves_image_and_mask_together(tmp_path):
    regions = [box(20, 60, 100, 140), box(150, 150, 200, 200)]  # cell (3, 5); too small
    write_instances(tmp_path / "entityseg_train.json", tmp_path / "images", regions)
    dataset = opened(tmp_path)
    mask = whole_mask(dataset)
    assert mask[100, 50].tolist() == [0, 192, 64] and not mask[170, 170].any()
    save_image(tmp_path / "images" / "a.jpg", mask, format="PNG")
    transform = dataset.training_transform(flips=True)
    rows = [transform(dataset.source[0], np.random.default_rng(seed)) for seed in range(8)]
    assert all(np.array_equal(row["image"], row["mask"]) for row in rows)
    assert len({row["image"].tobytes() for row in rows}) > 4
    assert {bool(row["mask"][1, 16, 6]) for row in rows} == {False, True}  # some are flipped


def test_imagenet_m_and_c_stretch_their_masks_to_the_image(tmp_path):
    save_image(tmp_path / "train" / "n01" / "a.JPEG", np.zeros((40, 80, 3)))
    write_json(tmp_path / "train_mask" / "n01" / "a.json", [box(0, 0, 256, 512, side=512)])
    mask = whole_mask(opened(tmp_path))
    assert mask.shape == (40, 80, 3) and mask[20, 20].tolist() == [0, 128, 64]
    assert not mask[20, 60].any()
    for level, kind in enumerate(("canny", "depth", "normal"), start=1):
        save_image(tmp_path / f"train_{kind}" / "n01" / "a.jpeg", np.full((9, 9, 3), 50 * level))
    dataset = opened(tmp_path)
    assert {whole_mask(dataset, seed)[20, 20, 0] for seed in range(24)} == {0, 50, 100, 150}


def test_plain_images_cannot_serve_a_model_with_masks(photos):
    with pytest.raises(UserError, match=r"has no masks.*--mask-mode none"):
        opened(photos)
    with pytest.raises(UserError, match="no folder train-semi"):
        opened(photos, dataset_name="imagenetS")


@pytest.mark.skipif(not COCO.is_dir(), reason="needs a copy of COCO beside the repository")
def test_real_coco_trains_with_masks(train):
    last = metrics(train(data=COCO, mask_mode="residual", sample_every=4))[-1]
    assert last["skipped_samples"] == 0 and last["mask_codebook_usage"] > 0
