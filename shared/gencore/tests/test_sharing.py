import pytest

from gencore.secrets import shareable


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("/home/ann/my photos/", ".../my photos"),
        ("/photos", ".../photos"),
        ("~ann/data/{0..9}.tar", ".../{0..9}.tar"),
        ("../ann/model.pt", ".../model.pt"),
        ("clients/ann", ".../ann"),
        ("open_clip:local-dir:/home/ann/clip", "open_clip:local-dir:.../clip"),
        ("https://ann:key@inside.example/ann/0.tar?sig=key", ".../0.tar"),
        ("cannot read /home/ann/a.jpg: it is empty", "cannot read .../a.jpg: it is empty"),
        *((same, same) for same in ("facebook/dinov2-small", "DiT-B/2", "a / b", "</b>", 3, None)),
        ("hf://datasets/owner/name/*.tar", "hf://datasets/owner/name/*.tar"),
    ],
)
def test_only_the_last_part_of_a_place_is_left(given, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clients" / "ann").mkdir(parents=True)
    assert shareable({"a": [given], "wandb_entity": "ann"}) == {"a": [expected]}
    assert shareable(expected) == expected
