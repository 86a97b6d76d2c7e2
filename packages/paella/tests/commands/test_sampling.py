"""paella-sample: prompts, sizes, and changing a given picture."""

import numpy as np
import pytest
import torch
from PIL import Image

import paella
from gencore import UserError
from gencore.demo import Scenes
from gencore.editing import Edit
from paella.commands import sample
from paella.flags import Sample


@pytest.fixture
def draw(model_dir, tmp_path):
    def draw(out="out.png", **arguments):
        named = {k: str(v) if k in ("init_image", "mask") else v for k, v in arguments.items()}
        sample(Sample(model=str(model_dir), out=str(tmp_path / out), **named))
        return np.asarray(Image.open(tmp_path / out)) if out.endswith(".png") else tmp_path / out

    return draw


@pytest.fixture
def scene(tmp_path):
    Scenes(16)[0].image().save(tmp_path / "scene.png")
    return tmp_path / "scene.png"


def test_a_file_of_prompts_fills_a_folder(draw, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("red\r\n\r\n赤い丸\r\n".encode("utf-16"))
    folder = draw("out", prompts_file=str(tmp_path / "prompts.txt"), num=2, batch_size=3)
    captions = [path.read_text("utf-8") for path in sorted(folder.glob("*.txt"))]
    assert captions == ["red\n", "red\n", "赤い丸\n", "赤い丸\n"]
    assert len(list(folder.glob("*.png"))) == 4


@pytest.mark.parametrize("prompt", ["", "word " * 5000, "赤い丸 🔴"], ids=["empty", "long", "ja"])
def test_awkward_prompts_sample_at_another_size(draw, prompt):
    assert draw(prompt=(prompt,), size=(8, 36)).shape == (8, 36, 3)


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 1},
        {"temperature": (5.0,)},
        {"guidance": 9.0},
        {"guidance_mode": "three_way"},
        {"typical_mass": 0.05},
        {"renoise_mode": "rand"},
        {"renoise_steps": 0},
    ],
    ids=str,
)
def test_each_sampler_flag_reaches_the_sampler(draw, change):
    # A barely trained model hardly heeds its text, so this takes many tokens to show.
    common = {"prompt": ("a small red circle",), "size": (96,)}
    assert not np.array_equal(draw(**common, **change), draw(**common))


def test_generate_draws_what_the_command_draws(draw, model_dir):
    options = {"num": 2, "steps": 2, "guidance": 3.0, "seed": 5, "batch_size": 3}
    files = sorted(draw("out", prompt=("red", "blue"), **options).glob("*.png"))
    model = paella.load(model_dir)
    images = model.generate(["red", "blue"], **options)
    assert images.dtype == torch.uint8
    assert np.array_equal(images.permute(0, 2, 3, 1), [np.asarray(Image.open(f)) for f in files])
    assert model.generate("red").shape == model.generate().shape == (1, 3, 16, 16)
    with pytest.raises(UserError, match="1 or more"):
        model.generate(steps=0)


def test_inpainting_keeps_the_tokens_outside_the_mask(draw, scene, tmp_path, monkeypatch):
    mask = np.zeros((32, 32), np.uint8)
    mask[:, 18:] = 255  # from pixel 9 of 16, so the last two columns of tokens
    Image.fromarray(mask).save(tmp_path / "mask.png")
    monkeypatch.setattr(Edit, "finish", lambda _, image: image)  # what the model itself drew
    kept = draw(init_image=scene, strength=0)
    for mode in ("start", "prev", "rand"):
        for strength in (None, 0.6):
            painted = draw(
                init_image=scene, mask=tmp_path / "mask.png", renoise_mode=mode, strength=strength
            )
            assert np.array_equal(painted[:, :8], kept[:, :8])
            assert not np.array_equal(painted[:, 8:], kept[:, 8:])


def test_outpainting_keeps_the_picture_where_it_is_put(draw, scene):
    scaled = Image.open(scene).resize((16, 16), Image.Resampling.LANCZOS)
    assert np.array_equal(draw(init_image=scene, size=(24, 32))[4:20, 8:24], scaled)
    moved = draw(init_image=scene, size=(24, 32), offset=(0, 16))
    assert np.array_equal(moved[:16, 16:], scaled)
    other = draw(init_image=scene, size=(24, 32), offset=(0, 16), seed=1)
    assert np.array_equal(other[:16, 16:], scaled)
    assert not np.array_equal(other[16:], moved[16:])  # the rest is drawn, so the seed changes it
    assert not np.array_equal(draw(init_image=scene), draw(init_image=scene, strength=0))


def test_bad_requests_are_refused(draw, scene, tmp_path):
    Image.new("L", (16, 16)).save(tmp_path / "black.png")
    Image.new("L", (16, 40), 255).save(tmp_path / "tall.png")
    for arguments, message in [
        ({"size": (16, 18)}, "multiple of 4"),
        ({"mask": scene}, "need --init-image"),
        ({"init_image": tmp_path / "absent.png"}, "absent.png"),
        ({"init_image": scene, "mask": tmp_path / "black.png"}, "no white"),
        ({"init_image": scene, "mask": tmp_path / "tall.png"}, "image's shape"),
        ({"init_image": scene, "size": (24,), "offset": (12, 0)}, "does not fit"),
        ({"init_image": scene, "offset": (4, 0)}, "and --size"),
        ({"init_image": scene, "size": (16,), "offset": (4, 0)}, "does not fit"),
        ({"strength": 0.5}, "need --init-image"),
        ({"init_image": scene, "size": (24,), "strength": 2 / 3}, "Leave out --strength"),
        ({"temperature": (1.0, 1.0, 1.0)}, "one value or two"),
    ]:
        with pytest.raises(UserError, match=message):
            draw(**arguments)
    assert not (tmp_path / "out.png").exists()


def test_the_typical_filter_keeps_everything_at_full_mass():
    logits = torch.randn(5, 9, generator=torch.Generator().manual_seed(0))
    assert paella.typical_filter(logits, mass=1.5).all()


def test_a_guidance_of_1_is_none_in_either_mode(model_dir):
    model, hot = paella.load(model_dir), {"num": 8, "temperature": (1, 1)}
    plain = model.generate("red", guidance=1, **hot)
    assert torch.equal(model.generate("red", guidance=1, guidance_mode="three_way", **hot), plain)
    assert not torch.equal(
        model.generate("red", guidance=9, guidance_mode="three_way", **hot), plain
    )
