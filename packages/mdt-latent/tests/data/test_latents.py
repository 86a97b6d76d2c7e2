"""Shards, good and bad; codecs; preparing."""

import io
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent
from gencore import UserError
from gencore.data import BadSample, Sample, open_source
from gencore.errors import Stopped
from gencore.processes import World
from mdt_latent.commands import prepare
from mdt_latent.data.codecs import Codec, load_codec
from mdt_latent.data.crop import CentreCrop
from mdt_latent.data.latent_shards import read_latent
from mdt_latent.data.open import open_data
from mdt_latent.flags import Prepare

SHARDS = Path(__file__).parents[1] / "shards"
MOMENTS = np.random.default_rng(0).normal(size=(8, 8, 8)).astype(np.float32)


def pickled(label=0, value=MOMENTS):
    return {"latent": pickle.dumps(value), "cls": str(label).encode()}


def plain(label=0, value=MOMENTS[:4]):
    np.save(file := io.BytesIO(), value)
    return {"latent.npy": file.getvalue(), "cls": str(label).encode()}


def last_line(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def opened(data, **settings):
    return open_data(mdt_latent.Config.create(data=data, **settings), World())


@pytest.mark.parametrize(
    ("name", "total"), [("numpy1-0000", -59064.248), ("numpy2-0001", -58176.931)]
)
def test_the_originals_shards_are_read_exactly(name, total):
    source = open_source(str(SHARDS / f"latent-{name}.tar"), need=("latent", "label"))
    arrays = [read_latent(source[index].members) for index in range(len(source))]
    assert np.sum(arrays, dtype=np.float64) == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_and_memory_order(protocol):
    layouts = [np.asfortranarray(MOMENTS), MOMENTS[::2], MOMENTS.transpose(1, 0, 2)]
    for array in [MOMENTS, MOMENTS.astype(">f8"), MOMENTS.astype("f2"), *layouts]:
        assert np.array_equal(read_latent({"latent": pickle.dumps(array, protocol)}), array)


def test_nothing_but_float_arrays_is_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([[[Payload()]]], dtype=object)
    values = [Payload(), objects, {"a": MOMENTS}, MOMENTS.astype(int), torch.zeros(8, 8, 8)]
    samples = [pickled(value=value) for value in [*values, MOMENTS * np.nan, MOMENTS[0]]]
    samples += [plain(value=objects), {"latent": pickled()["latent"][:99]}]
    for members in [*samples, {"latent": b"\x80\x02Nr\xff\xff\xff\x7f."}]:
        with pytest.raises(BadSample):
            read_latent(members)
    assert not (tmp_path / "ran").exists()


def test_moments_are_sampled_and_finished_latents_are_not(write_shard):
    data = opened(write_shard([pickled(), pickled(6)]))
    assert (data.in_channels, data.input_size, data.transform.num_classes) == (4, 8, 7)
    batch = {"latent": torch.tensor(MOMENTS[None])}
    torch.manual_seed(0)
    expected = mdt_latent.sample_latents(batch["latent"], torch.randn(1, 4, 8, 8))
    torch.manual_seed(0)
    assert torch.equal(data.latents(batch), expected)

    data, batch = opened(write_shard([plain()])), {"latent": batch["latent"][:, :4]}
    assert data.in_channels == 4 and torch.equal(data.latents(batch), batch["latent"])


def test_single_bad_samples_are_skipped_and_named(train, write_shard, capsys):
    bad = [pickled(value=MOMENTS[:, :4, :4]), pickled(value=Path()), pickled(99), pickled("cat")]
    data = write_shard(bad + [pickled(index % 3) for index in range(28)])
    run = train(data=data, num_classes=3, max_steps=8, source={"max_bad_share": 0.2})
    assert last_line(run)["skipped_samples"] == 4
    errors = capsys.readouterr().err
    assert all(f"a.tar/000000{index}" in errors for index in range(4))


@pytest.mark.parametrize(
    ("samples", "settings", "message"),
    [
        ([pickled(value=Path())] * 4, {}, "pickled pathlib"),
        ([pickled(n) for n in range(9)], {"num_classes": 5}, "--num-classes 9"),
        ([pickled(10**9), pickled()], {}, "label 1000000000"),
        ([pickled()] * 4, {"input_size": 32}, r"shape \(8, 8, 8\).*\(4, 32, 32\)"),
        ([pickled()] * 4, {"image_size": 32}, "size 8, which stand for 64 px"),
        ([pickled()] * 4, {"codec": "pixels"}, r"shape \(8, 8, 8\).*\(3, 8, 8\)"),
        ([{"latent": pickled()["latent"]}] * 4, {"num_classes": 5}, "--num-classes 0"),
        ([{"txt": b"words"}] * 4, {}, "neither images nor latents"),
        ([pickled()] * 4, {"eval.every": 1000}, "--eval.reference"),
        ([pickled()] * 4, {"eval.every": 1000, "eval.reference": "gone.npz"}, "gone.npz"),
    ],
)
def test_unusable_data_is_refused_at_the_start(samples, settings, message, train, write_shard):
    data = write_shard(samples)
    with pytest.raises(UserError, match=message):
        train(data=data, **settings)
    assert not (data.parent / "run").exists()


def test_one_streamed_shard_serves_several_workers(train, write_shard):
    data = write_shard([pickled(n % 3) for n in range(9)], "only.tar.gz")
    with pytest.raises(UserError, match="--num-classes"):
        train(data=data)
    assert last_line(train(data=data, num_classes=3, workers=2))["step"] == 3


def test_latents_of_unknown_origin_still_give_pictures(train, write_shard, capsys):
    run = train(data=write_shard([pickled(value=MOMENTS[:2])] * 4), sample_every=3)
    assert len(list(run.glob("samples/*.png"))) == 2 and "--codec" in capsys.readouterr().err


def test_the_crop_halves_then_resizes_then_centres():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (37, 90, 3), np.uint8))
    halved = image.resize((45, 18), Image.BOX).resize((22, 9), Image.BOX)
    expected = np.asarray(halved.resize((20, 8), Image.BICUBIC))[:, 6:14]
    row = CentreCrop(8)(Sample("a", load_image=lambda _: image), None)
    assert np.array_equal(row["image"].transpose(1, 2, 0), expected)


def test_prepared_pixels_are_the_images_mixed(photos, tmp_path, train):
    prepare(Prepare(data=str(photos), out=str(tmp_path / "out"), preset="demo", image_size=16))
    direct, stored = opened(photos, image_size=16), opened(tmp_path / "out")

    def rows(data, name):
        found = (data.transform(data.source[index], None) for index in range(20))
        return [(row["label"], row[name].tobytes()) for row in found]

    assert rows(stored, "latent") != rows(direct, "image")
    assert sorted(rows(stored, "latent")) == sorted(rows(direct, "image"))
    assert stored.space == direct.space and stored.images == str(photos)
    run = train(data=tmp_path / "out", **{"eval.every": 3})
    assert last_line(run)["reference_count"] == 20
    assert mdt_latent.load(run).generate(["Dark night", 1]).shape == (2, 3, 16, 16)

    next((tmp_path / "out").glob("*.tar")).write_bytes(b"")
    with pytest.raises(UserError, match="cut short"):
        opened(tmp_path / "out")


def test_a_vae_prepares_what_it_gives_directly(photos, tmp_path, train, make_vae):
    name, vae = make_vae(latent_channels=5, scaling_factor=0.5, shift_factor=0.25)
    prepare(Prepare(data=str(photos), out=str(tmp_path / "out"), codec=name, image_size=16))
    direct, stored = opened(photos, codec=name, image_size=16), opened(tmp_path / "out")
    image = torch.tensor(direct.transform(direct.source[0], None)["image"][None])
    posterior = vae.encode(image / 127.5 - 1).latent_dist
    moments = torch.tensor(np.stack([read_latent(stored.source[n].members) for n in range(20)]))
    assert (moments - posterior.parameters).abs().amax((1, 2, 3)).min() < 1e-5

    torch.manual_seed(0)
    drawn = posterior.sample()
    torch.manual_seed(0)
    latents = direct.latents({"image": image})
    torch.testing.assert_close(latents, 0.5 * (drawn - 0.25))
    torch.testing.assert_close(stored.space.to_codec(latents), drawn)
    for run, data in (("a", {"data": photos, "codec": name}), ("b", {"data": tmp_path / "out"})):
        model = mdt_latent.load(train(run, image_size=16, **data))
        assert model.generate(num=2).shape == (2, 3, 16, 16)

    moved = shutil.move(name, tmp_path / "moved")
    assert opened(tmp_path / "out", codec=moved).space.codec == str(moved)
    with pytest.raises(UserError, match="encodes otherwise"):
        opened(tmp_path / "out", codec=make_vae("other", seed=1, latent_channels=5)[0])


def test_a_vaes_channel_statistics_standardise_its_latents(photos, tmp_path, train, make_vae):
    mean, std = torch.tensor([[1.0, -2.0], [0.5, 4.0]])[..., None, None]
    name, vae = make_vae(latent_channels=2, scaling_factor=0.5)
    prepare(Prepare(data=str(photos), out=str(tmp_path / "before"), codec=name, image_size=16))
    before = train("earlier", data=photos, codec=name, max_steps=1)
    make_vae(latent_channels=2, scaling_factor=0.5, latents_mean=[1, -2], latents_std=[0.5, 4])
    prepare(Prepare(data=str(photos), out=str(tmp_path / "after"), codec=name, image_size=16))

    direct, image = opened(photos, codec=name, image_size=16), torch.zeros(1, 3, 16, 16).byte()
    posterior = vae.encode(image / 127.5 - 1).latent_dist
    torch.manual_seed(0)
    drawn = posterior.sample()
    torch.manual_seed(0)
    latents = direct.latents({"image": image})
    torch.testing.assert_close(latents, 0.5 * (drawn - mean) / std)
    torch.testing.assert_close(opened(tmp_path / "after").space.to_codec(latents), drawn)

    # Shards and weights that were made without them keep their meaning.
    assert not opened(tmp_path / "before").space.latents_std
    resumed = train("earlier", data=photos, codec=name, max_steps=2)
    for run in (resumed, train(data=photos, init_from=before, max_steps=1)):
        assert not mdt_latent.load(run).space.latents_std


def test_a_codec_is_fetched_at_its_revision(make_vae, monkeypatch):
    from diffusers import AutoencoderKL

    folder, asked = make_vae()[0], []
    for method in ("from_pretrained", "load_config"):

        def local(name, real=getattr(AutoencoderKL, method), **options):  # noqa: B008
            asked.append((name, options.pop("revision", None)))
            return real(folder, **options)

        monkeypatch.setattr(AutoencoderKL, method, local)
    assert load_codec("owner/vae@v2", "cpu").name == "owner/vae@v2"
    assert asked[:2] == [("owner/vae", "v2")] * 2


def test_preparing_resumes_and_gives_the_same_bytes_on_two_ranks(
    write_shard, tmp_path, monkeypatch
):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    data = write_shard([{"png": file.getvalue(), "cls": b"%d" % (n % 7)} for n in range(600)])
    settings = {"data": str(data), "image_size": 4, "batch_size": 256, "device": "cpu"}
    calls = []

    def encode(self, images):
        calls.append(len(images))
        if len(calls) == 2:
            raise Stopped
        return images

    monkeypatch.setattr(Codec, "encode", encode)
    with pytest.raises(Stopped):
        prepare(Prepare(out=str(tmp_path / "one"), **settings))
    with pytest.raises(UserError, match="unfinished"):
        opened(tmp_path / "one")
    prepare(Prepare(out=str(tmp_path / "one"), **settings))
    assert sum(calls) == 600 + calls[1]

    prepare(Prepare(out=str(tmp_path / "two"), nproc=2, **settings))
    one, two = (
        [p.read_bytes() for p in sorted(tmp_path.glob(f"{n}/*.tar"))] for n in ("one", "two")
    )
    assert one == two and len(one) == 3
    assert opened(tmp_path / "two").transform.num_classes == 7


def test_pickled_shards_convert_to_plain_ones(tmp_path):
    prepare(Prepare(data=str(SHARDS), out=str(tmp_path / "out")))
    data = opened(tmp_path / "out")
    assert (len(data.source), data.in_channels, data.transform.num_classes) == (128, 4, 10)
    assert set(data.source[0].members) == {"latent.npy", "cls"} and data.images is None
