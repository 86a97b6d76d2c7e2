"""A picture as the condition: pairs as people have them, and what is drawn for them."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent
from gencore import UserError
from gencore.data import with_dataset
from gencore.editing import as_tensor
from gencore.processes import World
from gencore.runs import read_model
from mdt_latent.commands import export, sample
from mdt_latent.data.open import open_data
from mdt_latent.data.paired_data import for_pairs, with_pair
from mdt_latent.data.pairs import PARTNER, are_label_maps
from mdt_latent.evaluate import evaluate
from mdt_latent.flags import Evaluate, Export, Sample

PALETTE = np.array([[0, 0, 200], [250, 0, 0], [0, 250, 100], [250, 250, 0]], np.uint8)
MODERN = {"preset": "modern", "image_size": 16, "eval.num_steps": 2, "eval.cfg_scales": [1.5]}


def pair(number):
    """A label map of 45 × 33 px, and a picture whose red channel is the map's."""
    rng = np.random.default_rng(number)
    labels = PALETTE[rng.integers(4, size=(3, 5)).repeat(11, 0).repeat(9, 1)]
    picture = np.dstack([labels[..., 0], rng.integers(256, size=(33, 45, 2), dtype=np.uint8)])
    return Image.fromarray(labels), Image.fromarray(picture)


def as_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def side_by_side(root, numbers=range(12)):
    for n in numbers:
        save(Image.fromarray(np.hstack(pair(n)[::-1])), root / f"{n:02d}.png")
    return {"data": root, "pairs": "right"}


def two_folders(root):
    for n, (labels, picture) in enumerate(map(pair, range(12))):
        (
            save(labels, root / "maps" / f"{n:02d}.bmp"),
            save(picture, root / "photos" / f"{n:02d}.png"),
        )
    return {"data": root / "photos", "condition_data": root / "maps"}


def unlike_their_maps(root):
    """As photographs are, of which a label map gives away only the layout."""
    settings = two_folders(root)
    for n in range(12):
        save(pair(n + 50)[1], root / "photos" / f"{n:02d}.png")
    return settings


def metadata(root):
    rows = [
        {"image": f"images/{n:02d}.png", "conditioning_image": f"conditioning_images/{n:02d}.png"}
        for n in range(12)
    ]
    for row, (labels, picture) in zip(rows, map(pair, range(12)), strict=True):
        save(labels, root / row["conditioning_image"]), save(picture, root / row["image"])
    (root / "train.jsonl").write_text("\n".join(json.dumps(row | {"text": "a"}) for row in rows))
    return {"data": root, "condition": "image"}


def parquet(root):
    import pyarrow.parquet

    cells = [[{"bytes": as_png(one), "path": None} for one in pair(n)] for n in range(12)]
    columns = dict(zip(("conditioning_image", "image"), zip(*cells, strict=True), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), root / "pairs.parquet")
    return {"data": root / "pairs.parquet", "condition": "image"}


def rows_of(settings, dataset=None):
    config = mdt_latent.Config.create(**{"preset": "small", "image_size": 16} | settings)
    config = for_pairs(with_dataset(config, dataset), World())
    data = with_pair(open_data(config, World()), config, None, is_new=True)
    rows = [data.transform(data.source[n], np.random.default_rng(0)) for n in range(12)]
    return data, {name: np.stack([row[name] for row in rows]) for name in ("image", PARTNER)}


def are_aligned(rows):
    """Away from the borders of areas, where the picture is a mixture."""
    labels, red = (np.asarray(rows[name])[:, 0] for name in (PARTNER, "image"))
    return (labels[red > 235] == 250).all() and (labels[red < 15] == 0).all()


@pytest.mark.parametrize("layout", [two_folders, metadata, parquet, "tuple", "swapped", "dict"])
def test_every_layout_gives_the_same_aligned_pairs(tmp_path, layout):
    _, expected = rows_of(side_by_side(tmp_path / "halves"))
    colours = np.unique(expected[PARTNER].transpose(0, 2, 3, 1).reshape(-1, 3), axis=0)
    assert colours.tolist() == sorted(PALETTE.tolist())
    assert are_aligned(expected)
    if isinstance(layout, str):
        items = {
            "tuple": lambda labels, picture: (picture, labels),
            "swapped": lambda labels, picture: (
                as_tensor(labels) / 255,
                as_tensor(picture) / 127.5 - 1,
            ),
            "dict": lambda labels, picture: {"conditioning_image": labels, "image": picture},
        }
        settings = {"pairs": "left"} if layout == "swapped" else {"condition": "image"}
        _, found = rows_of(settings, [items[layout](*pair(n)) for n in range(12)])
    else:
        (root := tmp_path / "data").mkdir()
        _, found = rows_of(layout(root))
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_augmentation_moves_both_and_keeps_a_label_maps_colours(tmp_path):
    data, rows = rows_of(side_by_side(tmp_path))
    torch.manual_seed(0)
    batch, _ = data._augmented({name: torch.tensor(one) for name, one in rows.items()}, "image")
    assert not np.array_equal(batch[PARTNER], rows[PARTNER])
    assert {*batch[PARTNER].flatten().tolist()} <= {*PALETTE.flat}
    assert are_aligned(batch)


def test_only_areas_in_few_colours_are_label_maps():
    numbers = np.random.default_rng(0).integers(3, size=(4, 1, 4, 4), dtype=np.uint8)
    lines = np.zeros((4, 1, 32, 32), np.uint8)
    lines[..., ::8] = 255
    assert are_label_maps(numbers.repeat(8, 2).repeat(8, 3)) and not are_label_maps(lines)
    assert not are_label_maps(np.stack([as_tensor(pair(n)[1]) for n in range(4)]))


@pytest.mark.parametrize("lost", ["maps/03.bmp", "photos/03.png"])
def test_a_picture_without_its_partner_is_named_and_unusable(train, tmp_path, lost):
    settings = two_folders(tmp_path)
    (tmp_path / lost).unlink()
    with pytest.raises(UserError, match=r"(?s)(?=.*03\.)(?=.*max-bad-share)"):
        train(**settings, val_share=0)
    train(**settings, source={"max_bad_share": 0.2})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"condition": "image"}, "Say where the conditions are"),
        ({"condition_from": "blur"}, "takes gray, edges"),
        ({"condition_from": "gray", "pairs": "left"}, "Give one"),
        ({"condition": "class", "pairs": "left"}, "need --condition image"),
    ],
)
def test_unclear_settings_are_refused(train, photos, settings, message):
    with pytest.raises(UserError, match=message):
        train(data=photos, **settings)


def test_pairs_resume_exactly_and_only_samples_are_shared(train, tmp_path):
    settings = unlike_their_maps(tmp_path) | MODERN
    settings |= {"augment": True, "sample_every": 4, "cooldown_share": 0}
    whole = train("whole", **settings, max_steps=4)
    train("parts", **settings, max_steps=2)
    shutil.move(settings["condition_data"], moved := tmp_path / "moved")
    parts = train("parts", **settings | {"condition_data": moved}, max_steps=4)
    first, second = (read_model(run, "mdt-latent").tensors for run in (whole, parts))
    assert all(torch.equal(first[name], second[name]) for name in first)
    shared = {
        path.name.split("-")[2]: Image.open(path).info.get("gencore shareable")
        for path in whole.glob("samples/*.png")
    }
    assert shared == {"pairs": None, "samples": "yes"}
    assert str(tmp_path).encode() not in (whole / "model.safetensors").read_bytes()


@pytest.mark.parametrize("route", ["dit", "conv_dit", "latents"])
def test_the_condition_guides_and_names_the_results(train, tmp_path, make_vae, route):
    settings = {"dit": {}, "conv_dit": MODERN, "latents": MODERN | {"codec": make_vae()[0]}}[route]
    run = train(
        **side_by_side(tmp_path / "data") | settings | {"image_size": "22x14", "sample_every": 3}
    )
    model, (labels, _) = mdt_latent.load(run), pair(0)
    drawn = model.generate(condition_image=[labels, pair(1)[0]], seed=[0, 0], decode=False)
    assert not torch.equal(*drawn)
    assert not torch.equal(
        drawn[:1], model.generate(condition_image=labels, guidance=5, decode=False)
    )

    out = tmp_path / "out"
    sample(Sample(model=str(run), condition_image=(str(tmp_path / "data"),), out=str(out)))
    assert sorted(path.name for path in out.glob("*.png")) == [f"{n:02d}.png" for n in range(12)]
    alone = model.generate(condition_image=labels)[0]  # the command took this half of its file
    assert alone.shape == (3, 14, 22)
    assert (alone.int() - as_tensor(Image.open(out / "00.png"))).abs().max() <= 1
    with pytest.raises(UserError, match="being read"):
        sample(Sample(model=str(run), condition_image=(str(out),), out=str(out)))
    with pytest.raises(UserError, match="--condition-image"):
        model.generate()


@pytest.mark.parametrize("made_by", ["gray", "downscale:4", "edges"])
def test_a_made_condition_is_taken_as_it_is_or_from_a_picture(train, tmp_path, made_by):
    for n in range(12):
        save(pair(n)[0], tmp_path / "data" / f"{n}.png")
    model = mdt_latent.load(train(data=tmp_path / "data", condition_from=made_by, **MODERN))
    picture = pair(20)[0].crop((0, 0, 32, 32)).resize((16, 16))
    condition = model.pictures(picture)[0]
    own = {"gray": picture.convert("L"), "downscale:4": picture.resize((4, 4))}.get(made_by)
    if own is None:  # a drawing in black on white
        own = Image.new("L", (64, 64), 255)
        own.paste(0, (0, 30, 64, 31))
        assert model.pictures(own)[0][0, 0].sum(1).nonzero().flatten().tolist() == [7]
        assert {*condition.flatten().tolist()} == {0, 255}
    else:
        assert (model.pictures(own)[0].int() - condition).abs().max() <= 1
    if made_by == "gray":  # even untrained, the condition reaches the output at full resolution
        grey = model.generate(condition_image=own, num=32).float().mean((0, 1))
        assert np.corrcoef(grey.flatten(), condition.flatten())[0, 1] > 0.7


def test_eval_scores_held_out_pairs_and_the_model_goes_on_elsewhere(train, tmp_path):
    side_by_side(tmp_path / "data" / "test", range(20, 24))
    run = train(**side_by_side(tmp_path / "data" / "train") | MODERN | {"data": tmp_path / "data"})
    flags = {"model": str(run), "num": 4, "features": "demo", "perceptual_net": "none"}
    scores = evaluate(Evaluate(**flags))
    named = evaluate(Evaluate(**flags, data=str(tmp_path / "data" / "test")))
    assert 3 < scores["psnr_cfg1.5"] == named["psnr_cfg1.5"] < 20 and 0 < scores["ssim_cfg1.5"] < 1

    export(Export(model=str(run), out=f"{tmp_path}/export/"))
    assert 'condition_image="input.png"' in (tmp_path / "export" / "README.md").read_text()
    again = two_folders(tmp_path / "other") | MODERN | {"init_from": tmp_path / "export", "lr": 0}
    before, after = (mdt_latent.load(one) for one in (run, train("again", **again)))
    assert torch.equal(*(one.generate(condition_image=pair(0)[0]) for one in (before, after)))


@pytest.mark.parametrize("kind", ["label maps", "gray", "downscale:2", "copies"])
def test_samples_that_repeat_the_users_pictures_are_not_shared(train, tmp_path, kind):
    settings = unlike_their_maps(tmp_path) | MODERN | {"sample_every": 4, "val_share": 0.3}
    if kind == "copies":  # in flat colours, so they pass for label maps
        settings["data"] = shutil.copytree(tmp_path / "maps", tmp_path / "same")
    elif kind != "label maps":
        settings |= {"condition_data": None, "condition_from": kind}
    run = train(**settings)
    export(Export(model=str(run), out=f"{tmp_path}/export/", allow_copies=True))
    in_report = "data:image/png" in (run / "report.html").read_text()
    assert in_report == (tmp_path / "export" / "samples.png").exists() == (kind == "label maps")
    assert list(run.glob("samples/*-pairs-*.png"))


def test_a_model_without_pairs_can_start_one_with_them(train, tmp_path):
    settings = side_by_side(tmp_path / "data") | MODERN
    first = train("first", data=settings["data"], **MODERN, **{"model.coarsening": 2})
    before, after = (
        mdt_latent.load(run).network for run in (first, train(**settings, init_from=first, lr=0))
    )
    assert after.picture_embedder and torch.equal(before.pos_embed, after.pos_embed)


def test_eval_reports_lpips_with_the_weights_that_it_is_given(train, tmp_path):
    from torchvision.models.vgg import cfgs, make_layers

    torch.manual_seed(0)
    weights = {f"features.{key}": w for key, w in make_layers(cfgs["D"]).state_dict().items()}
    torch.save(weights, tmp_path / "vgg.pth")
    side_by_side(tmp_path / "data" / "test", range(20, 24))
    run = train(**side_by_side(tmp_path / "data" / "train") | MODERN | {"data": tmp_path / "data"})
    flags = {"num": 4, "features": "demo", "perceptual_net": f"vgg:{tmp_path / 'vgg.pth'}"}
    assert 0 < evaluate(Evaluate(model=str(run), **flags))["lpips_cfg1.5"] < 1
