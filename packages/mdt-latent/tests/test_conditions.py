"""Captions and image embeddings as conditions, and what `--init-from` carries over."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import mdt_latent
from gencore import UserError
from gencore.embedding_files import write_record
from gencore.encoders import load_image_encoder
from mdt_latent.commands import export, prepare, sample
from mdt_latent.evaluate import evaluate
from mdt_latent.flags import Evaluate, Export, Prepare, Sample

ENCODER = {"caption": {"text_encoder": "demo"}, "image-embedding": {"image_encoder": "demo"}}
LEARNING = {"preset": "modern", "image_size": 16, "max_steps": 60, "global_batch_size": 16}


@pytest.fixture
def conditioned(train, photos):
    def run(kind, name="run", **settings):
        return train(name, **{"data": photos, "condition": kind} | ENCODER.get(kind, {}) | settings)

    return run


def draw(run, out, **flags):
    sample(Sample(model=str(run), out=str(out), steps=10, **flags))
    return [np.asarray(Image.open(path)).mean() for path in sorted(out.glob("*.png"))]


def same_weights(*runs):
    torch.testing.assert_close(*(mdt_latent.load(r).state_dict() for r in runs), rtol=0, atol=0)


def test_prompts_and_negative_prompts_steer_the_picture(conditioned, tmp_path):
    run = conditioned("caption", **LEARNING, sample_every=60)
    export(Export(model=str(run), out=str(model := tmp_path / "a.safetensors")))
    dark, light = draw(model, tmp_path / "a", prompt=("dark night", "light day"), num=1)
    assert dark < 80 and light > 170  # the real ones have 30 and 220
    # Unclipped estimates, since a sample without a prompt may be black or white already.
    pipeline = mdt_latent.load(model)
    unprompted = torch.zeros(1, 3, 16, 16), torch.tensor([10.0]), pipeline.vectors([""])
    away_from = [
        127.5 * pipeline.space.to_codec(pipeline.guided(4, None, text)(*unprompted)).mean()
        for text in ("light day", "dark night")
    ]
    assert away_from[0] + 60 < away_from[1]
    asked = {"prompt": ("light day",), "num": 1, "internal_guidance": 1}
    against_itself = draw(model, tmp_path / "b", **asked, negative_prompt="light day", guidance=4)
    assert against_itself == pytest.approx(draw(model, tmp_path / "b", **asked, guidance=1))
    with pytest.raises(UserError, match="It takes --prompt"):
        draw(model, tmp_path / "c", classes=("0",))


def test_images_and_embeddings_are_drawn_in_their_order(conditioned, photos, tmp_path):
    run = conditioned("image-embedding", **LEARNING)
    names = [str(photos / folder / "0.png") for folder in ("light day", "dark_night")]
    light, dark = draw(run, tmp_path / "a", image_prompt=tuple(names), num=1)
    assert dark < 80 and light > 170

    images = torch.stack([torch.tensor(np.asarray(Image.open(name))) for name in names])
    rows, array = 7 * load_image_encoder("demo")(images.permute(0, 3, 1, 2)), tmp_path / "x.npy"
    np.save(array, rows)
    with pytest.raises(UserError, match="--embeddings-from demo"):
        draw(run, tmp_path / "b", embeddings=str(array))
    flags = {"embeddings": str(array), "embeddings_from": "demo", "num": 2, "seed": 999_998}
    means = draw(run, tmp_path / "b", **flags)
    assert min(means[:2]) > 170 and max(means[2:]) < 80
    write_record(array, {"image_encoder": "facebook/dinov2-small"})
    with pytest.raises(UserError, match="embeddings of facebook/dinov2-small"):
        draw(run, tmp_path / "c", embeddings=str(array))
    np.save(tmp_path / "y.npy", rows[:, :5])
    with pytest.raises(UserError, match="64 finite numbers"):
        draw(run, tmp_path / "c", embeddings=str(tmp_path / "y.npy"), embeddings_from="demo")


@pytest.mark.parametrize("kind", ["caption", "image-embedding", "none"])
@pytest.mark.parametrize("preset", ["demo", "small", "modern", "original"])
def test_each_condition_resumes_exactly_in_each_preset(conditioned, kind, preset):
    settings = {"preset": preset, "image_size": 16, "codec": "pixels", "cooldown": None}
    settings |= {"eval.every": 0, "workers": 0, "cache": False if preset == "small" else None}
    conditioned(kind, "broken", max_steps=1, **settings)
    runs = [conditioned(kind, name, max_steps=2, **settings) for name in ("broken", "steady")]
    same_weights(*runs)
    model = mdt_latent.load(runs[0])
    assert (model.condition.kind, model.num_classes) == (kind, 0)
    assert model.generate(num=2).shape == (2, 3, 16, 16)


@pytest.mark.parametrize("kind", ENCODER)
def test_prepared_shards_bring_their_condition(train, conditioned, photos, kind, tmp_path):
    for path in photos.glob("*/*.png"):
        path.with_suffix(".txt").write_text(f"picture {path.stem} of {path.parent.name}")
    shards = str(tmp_path / "shards")
    prepare(Prepare(data=str(photos), out=shards, preset="demo", condition=kind))
    run = train(data=shards, sample_every=3)
    assert mdt_latent.load(run).condition == mdt_latent.load(conditioned(kind, "direct")).condition
    scores = evaluate(Evaluate(model=str(run), guidance=(2.0,), features="demo"))
    assert scores["fd_demo_cfg2"] > 0
    with pytest.raises(UserError, match="knows only classes"):
        export(Export(model=str(run), out=str(tmp_path / "a.pt"), format="original"))
    with pytest.raises(UserError, match="encoder is demo, not other"):
        train("other", data=shards, **dict.fromkeys(ENCODER[kind], "other"))


def test_captions_without_classes_point_to_the_flag(train, conditioned, photos, capsys):
    flat = photos / "dark_night"
    with pytest.raises(UserError, match="has no captions"):
        conditioned("caption", data=flat)
    with pytest.raises(UserError, match="no class labels"):
        conditioned("class", data=flat)
    with pytest.raises(UserError, match="--text-encoder needs --condition caption"):
        train(text_encoder="demo")
    for path in flat.glob("*.png"):
        path.with_suffix(".txt").write_text("night")
    train(data=flat)
    assert "--condition caption" in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["small", "modern"])
def test_another_size_and_condition_keep_all_other_weights(conditioned, preset, capsys):
    first = conditioned("class", "first", preset=preset, image_size=16)
    tuned = {"preset": preset, "init_from": first, "image_size": 32, "lr": 0}
    conditioned("caption", "second", **tuned, max_steps=1)
    said = capsys.readouterr().err
    assert "y_embedder" in said and "from 4 × 4 to 8 × 8 tokens" in said
    before, after = map(mdt_latent.load, (first, conditioned("caption", "second", **tuned)))
    assert after.generate("night").shape == (1, 3, 32, 32)
    for name, weight in before.state_dict().items():
        if not name.startswith(("y_embedder", "pos_embed")):
            assert torch.equal(after.state_dict()[name], weight), name
    shrunk = after.pos_embed.view(4, 2, 4, 2, -1).mean((1, 3)).flatten()
    assert torch.cosine_similarity(shrunk, before.pos_embed.flatten(), dim=0) > 0.9


def test_a_codec_from_a_folder_is_stored_with_the_model(train, photos, make_vae, tmp_path):
    folder, _ = make_vae()
    settings = {"data": photos, "codec": folder, "preset": "modern", "image_size": 16}
    steady = train("steady", max_steps=3, cooldown=None, **settings)
    expected = mdt_latent.load(steady, codec=folder).generate()
    train(max_steps=2, cooldown=None, **settings)
    shutil.rmtree(folder)
    run = train(max_steps=3, cooldown=None, **settings)
    same_weights(run, steady)
    export(Export(model=str(run), out=str(tmp_path / "a.safetensors")))
    assert torch.equal(mdt_latent.load(tmp_path / "a.safetensors").generate(), expected)
    tuned = train("tuned", data=photos, preset="modern", init_from=run, lr=0, image_size=16)
    assert torch.equal(mdt_latent.load(tuned).generate(), expected)
