"""Classes go by their names, and are scored as often as the real images have them."""

import json

import pytest
import torch

import mdt_latent
from gencore import UserError
from gencore.demo import Scenes
from gencore.processes import World
from mdt_latent.evaluate import Evaluator, open_source


@pytest.fixture
def folders(tmp_path):
    def folders(name, **counts):
        for place, (kind, count) in enumerate(counts.items()):
            (tmp_path / name / kind).mkdir(parents=True)
            for n in range(count):
                scene = Scenes(16)[100 * len(name) + 30 * place + n]
                scene.image().save(tmp_path / name / kind / f"{n}.png")
        return tmp_path / name

    return folders


@pytest.mark.parametrize("architecture", ["dit", "conv_dit"])
def test_init_from_matches_classes_by_name(train, folders, capsys, architecture):
    def table(run):
        model = mdt_latent.load(run)
        return list(model.space.classes), next(model.network.y_embedder.parameters())

    sizes = {"model.architecture": architecture, "mode": "plain"}
    first = train("first", data=folders("two", cat=4, dog=4), **sizes)
    _, (cat, dog, none) = table(first)
    more = folders("three", Dog=4, bird=4, cat=4)
    names, rows = table(train("more", data=more, init_from=first, lr=0))
    assert names == ["Dog", "bird", "cat"] and "New: bird." in capsys.readouterr().err
    torch.testing.assert_close(rows[[0, 2, 3]], torch.stack([dog, cat, none]))
    assert not any(torch.allclose(rows[1], row) for row in (cat, dog, none))
    assert train("more", data=more, init_from=first, lr=0, max_steps=4)  # it resumes

    names, rows = table(
        train("fewer", data=folders("a", ant=4, dog=4), init_from=first.parent / "more", lr=0)
    )
    assert names == ["ant", "dog"] and len(rows) == 3
    torch.testing.assert_close(rows[1], dog)


def test_held_out_classes_go_by_name_too(train, folders):
    data = folders("two", cat=4, dog=4)
    run = train(data=data, val_data=folders("other", Dog=2, cat=2), eval_every=3)
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["val_count"] == 4
    with pytest.raises(UserError, match="such as fox"):
        train("refused", data=data, val_data=folders("wild", cat=2, fox=2))


def test_scores_ask_for_classes_as_the_reference_has_them(train, folders, monkeypatch):
    model = mdt_latent.load(train(data=folders("even", common=4, rare=4)))
    model.options, asked = model.options.changed(num_samples=40), []
    reference = open_source(str(folders("skewed", Rare=1, common=19)))
    generate = model.generate
    monkeypatch.setattr(
        model, "generate", lambda **how: asked.append(how["labels"]) or generate(**how)
    )
    Evaluator(model, World(), reference).score(model, 1)
    assert torch.cat(asked).bincount().tolist() == [38, 2]


def test_captions_count_to_their_end_and_must_be_legible(train, folders):
    data = folders("any", a=4)
    settings = {"data": data, "condition": "caption", "text_length": None}
    settings["text_encoder"] = "sentence-transformers/all-MiniLM-L6-v2"

    def captioned(*captions):
        for n, path in enumerate(data.rglob("*.png")):
            path.with_suffix(".txt").write_text(captions[n % 2], encoding="utf-8")
        return settings

    with pytest.raises(UserError, match=r"--text-encoder \S+multilingual"):
        train(**captioned("红色圆圈", "蓝色圆圈"))
    long = ["very " * 90 + colour for colour in ("red", "blue")]
    model = mdt_latent.load(train(**captioned(*long)))
    assert not torch.allclose(*model.vectors(long))
    with pytest.raises(UserError, match="does not know the words"):
        model.generate("红色圆圈")
