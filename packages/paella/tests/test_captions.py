"""Captions and prompts count to their last word, or the command stops."""

import pytest
import torch

import paella
from gencore import UserError
from gencore.demo import Scenes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LEAD = "a sharp studio photograph of one small round ornament, " * 4 + "and its colour is "


@pytest.fixture
def captioned(tmp_path):
    def captioned(*captions):
        (data := tmp_path / "data").mkdir()
        for n in range(6):
            Scenes(16)[n].image().save(data / f"{n}.png")
            (data / f"{n}.txt").write_text(captions[n % len(captions)], encoding="utf-8")
        return {"data": data, "text_encoders": [MINILM], "text_length": None}

    return captioned


def test_the_last_word_of_a_caption_or_a_longer_prompt_counts(train, captioned):
    settings = captioned(LEAD + "red", LEAD + "blue")
    with pytest.raises(UserError, match=r"cannot tell .*blue' from .*red'.* Raise --text-length"):
        train("cut", **settings | {"text_length": 24})
    model = paella.load(train(**settings))
    assert model.text_recipe.text_length == 56
    for lead in (LEAD, 3 * LEAD):
        red, blue = model.conditions([lead + "red", lead + "blue"]).pooled
        assert not torch.allclose(red, blue)
    beside_a_long_one = model.generate(["red", 3 * LEAD])[0]
    assert torch.equal(beside_a_long_one, model.generate("red")[0])
    with pytest.raises(UserError, match="does not know the words of '红色圆圈'"):
        model.generate("红色圆圈")


@pytest.mark.parametrize("captions", [("红色圆圈", "蓝色圆圈"), ("วงกลมสีแดง",), ("bán", "bàn")])
def test_captions_that_the_encoder_cannot_read_are_refused(train, captioned, captions):
    with pytest.raises(UserError, match=r"--text-encoders \S+multilingual"):
        train(**captioned(*captions))


def test_a_seed_gives_one_picture_in_any_batch(model_dir):
    model, hot = paella.load(model_dir), {"temperature": (1, 1)}
    five = model.generate("a circle", num=5, seed=3, **hot)
    assert not torch.equal(five[0], five[1])
    assert torch.equal(five[:2], model.generate("a circle", num=2, seed=3, **hot))
    assert torch.equal(five[1:], model.generate("a circle", num=4, seed=4, batch_size=3, **hot))
