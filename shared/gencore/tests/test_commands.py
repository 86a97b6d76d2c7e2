import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from gencore import UserError
from gencore.commands import Output, SampleFlags, Writing, parse_seeds, sample_images
from gencore.pictures import drawable, grid
from gencore.processes import World
from gencore.runs import BasePipeline


def kind(name, count=1, **options):
    return Output(Writing(out=name), count, **options).kind


def test_the_name_tells_what_to_write(tmp_path):
    (tmp_path / "old.png").mkdir()
    names = ["a.PNG", "a.jpg", "a", "eta0.5", "a.png/", str(tmp_path / "old.png")]
    assert list(map(kind, names)) == ["grid"] * 2 + ["folder"] * 4
    assert kind("a.npy", arrays=True) == "array"
    for name in ("a.npy", "a.gif", "a.txt"):
        with pytest.raises(UserError, match="must end in"):
            kind(name)
    with pytest.raises(UserError, match="at most 1024"):
        kind("a.png", 1025)


def test_a_folder_gets_each_image_and_caption_under_its_name(tmp_path):
    images = torch.arange(3, dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 3, 2, 2)
    output, captions = Output(Writing(out=str(tmp_path)), 3), ["one", "zwölf", ""]
    rows = [{"file_name": f"{n}.png", "prompt": c} for n, c in zip("abc", captions, strict=True)]
    seen = output.write(images.split(2), rows, World(), settings={}, text_files=True, score=list)
    assert torch.equal(torch.cat(seen), images)
    assert [np.asarray(Image.open(tmp_path / f"{n}.png")).max() for n in "abc"] == [0, 1, 2]
    assert [(tmp_path / f"{n}.txt").read_text("utf-8") for n in "abc"] == [
        f"{c}\n" for c in captions
    ]


class Shades(BasePipeline):
    def generate(self, num, seed, steps=1):
        shades = torch.arange(seed, seed + num, dtype=torch.uint8) * steps + self.shift
        return shades.view(-1, 1, 1, 1).expand(-1, 3, 2, 2)


def test_the_plain_sample_command_hands_its_flags_to_load_and_generate(tmp_path):
    def load(model, device, *, ema_width=0, absent=100):
        pipeline = Shades(nn.Linear(1, 1))
        pipeline.shift = absent + int(10 * ema_width)
        return pipeline

    flags = {"num": 3, "batch_size": 2, "seed": 5, "steps": 2, "ema_width": 0.1}
    sample_images(SampleFlags(model="m", out=str(tmp_path), **flags), load)
    found = {path.stem: np.asarray(Image.open(path)).max() for path in tmp_path.glob("*.png")}
    assert found == {"000005": 111, "000006": 113, "000007": 115}


def test_a_pipeline_stands_in_for_its_network():
    network = nn.Linear(2, 3)
    pipeline = Shades(network).to(torch.float64).eval()
    assert isinstance(pipeline, Shades) and pipeline.out_features == 3
    assert torch.equal(pipeline(x := torch.ones(2).double()), network(x))
    pipeline.load_state_dict({key: 0 * value for key, value in pipeline.state_dict().items()})
    assert pipeline.state_dict().keys() == {"weight", "bias"} and not network.weight.any()
    assert not hasattr(pipeline, "absent")


def test_seeds_are_read_as_people_list_them():
    assert parse_seeds(" 7, 4 – 5,") == [range(7, 8), range(4, 6)]
    for listed in ("5-1", "1,,2", "a"):
        with pytest.raises(UserError, match="rising"):
            parse_seeds(listed)


def test_a_grid_is_mostly_pictures_and_draws_any_script():
    def drawn(label):
        return np.asarray(grid(torch.zeros(8, 3, 32, 32), columns=4, row_labels=[label] * 2))

    assert 0.75 * drawn("a long caption " * 30)[..., 0].size < 8 * 64 * 64
    letters = ["é", "ü", "ж", "щ", "λ", "ש", "ع", "क", "ก", "赤", "丸"]
    assert len({drawn(letter).tobytes() for letter in letters}) == len(letters)
    assert [drawable(letter, 12)[0] for letter in letters[:-2]] == letters[:-2]
