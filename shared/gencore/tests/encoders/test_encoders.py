import gc
import hashlib
import json
import socket
import string
import time
import weakref
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers as hf
from huggingface_hub import close_session
from huggingface_hub import constants as hub
from PIL import Image
from safetensors.torch import load_file, save_file

from gencore.data import ImageTransform, Sample
from gencore.demo import CAPTIONS, Scenes
from gencore.encoders import (
    encode_clip_text,
    load_encoder_pair,
    load_image_encoder,
    load_text_encoder,
    share_space,
)
from gencore.errors import UserError
from gencore.hub import fetching, require
from gencore_testing import seeded_weight

AWKWARD = ["a cat", "", "dog " * 50_000, "赤い円 🙂 кот"]
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY["num_attention_heads"] = 2
VISION = {**TINY, "image_size": 16, "patch_size": 8}
LETTERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
LETTERS += [f"##{letter}" for letter in string.ascii_lowercase]
TEXT = {**TINY, "vocab_size": len(LETTERS), "max_position_embeddings": 20, "pad_token_id": 0}
TEXT |= {"bos_token_id": 2, "eos_token_id": 3}
OPEN_CLIP = {
    "embed_dim": 12,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 8, "head_width": 8, "layers": 1},
    "text_cfg": {"context_length": 20, "width": 8, "heads": 2, "layers": 1},
}
MODELS = {
    "bert": lambda: hf.BertModel(hf.BertConfig(**TEXT), add_pooling_layer=False),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=len(LETTERS), d_model=16, d_ff=8, d_kv=4, num_layers=1)
    ),
    "clip": lambda: hf.CLIPModel(
        hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=12)
    ),
    "clip_text": lambda: hf.CLIPTextModelWithProjection(
        hf.CLIPTextConfig(**TEXT, projection_dim=12)
    ),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=VISION)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
    "mae": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**VISION)),
    "resnet": lambda: hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1])),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tokenizer():
    return hf.BertTokenizer(vocab={token: number for number, token in enumerate(LETTERS)})


def save(kind, folder):
    model = MODELS[kind]().eval()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    if kind in ("clip", "resnet"):
        settings |= {"image_processor_type": "CLIPImageProcessor", "crop_size": settings["size"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model, str(folder)


def save_open_clip(folder, custom_text=False, resize_mode="shortest"):
    model = (open_clip.CustomTextCLIP if custom_text else open_clip.CLIP)(**OPEN_CLIP).eval()
    config = {"model_cfg": OPEN_CLIP | {"custom_text": custom_text}}
    config["preprocess_cfg"] = {"mean": [0.5] * 3, "std": [0.25] * 3, "resize_mode": resize_mode}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model, f"open_clip:local-dir:{folder}"


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def check_text_contract(encoder):
    pooled, sequence = encoder(AWKWARD)
    assert pooled.shape == (len(AWKWARD), encoder.width)
    assert sequence.shape == (len(AWKWARD), encoder.length, encoder.sequence_width)
    assert pooled.dtype == sequence.dtype == torch.float32
    assert sequence.isfinite().all()
    assert not pooled.requires_grad and not pooled.is_inference()
    close(encoder.pooled(AWKWARD[:2]), pooled[:2])
    assert encoder([]).sequence.shape == (0, encoder.length, encoder.sequence_width)


def scenes(**settings):
    samples = list(Scenes(**settings))
    images = torch.from_numpy(np.stack([sample.image() for sample in samples]))
    return images.permute(0, 3, 1, 2), np.array([sample.captions[0] for sample in samples])


def test_demo_text_is_stable_and_keeps_captions_apart():
    encoder = load_text_encoder("demo")
    check_text_contract(encoder)
    assert torch.pdist(encoder.pooled(CAPTIONS)).min() > 2
    assert torch.equal(encoder(["A RED, circle!"]).sequence, encoder(["a red circle"]).sequence)
    forward, backward = encoder(["red circle", "circle red"]).sequence
    assert not torch.equal(forward[0], backward[1])
    assert hashlib.sha1(forward.numpy().tobytes()).hexdigest()[:8] == "a428d002"


@pytest.mark.parametrize("size", [16, 32])
def test_the_nearest_demo_scene_has_the_same_caption(size):
    encoder = load_image_encoder("demo")
    gallery, gallery_captions = scenes(size=size, count=720, split="held_out")
    queries, captions = scenes(size=size, count=648, seed=1)
    features = encoder(queries)
    assert features.std(0).min() > 0.5 and features.abs().max() < 5
    nearest = torch.cdist(features + 0.1 * torch.randn_like(features), encoder(gallery)).argmin(1)
    assert (gallery_captions[nearest.numpy()] == captions).mean() >= 0.99
    assert encoder(torch.zeros(1, 1, 5, 9)).isfinite().all()
    assert not share_space("demo", "demo")


@pytest.mark.parametrize(("kind", "unmasked"), [("bert", False), ("t5", False), ("t5", True)])
def test_mean_pooling(tmp_path, kind, unmasked):
    model, name = save(kind, tmp_path)
    encoder = load_text_encoder(name, max_length=12, attend_to_padding=unmasked)
    check_text_contract(encoder)
    assert encoder.length == 12
    ids = tokenizer()(["a cat"], padding=unmasked and "max_length", max_length=12)["input_ids"]
    tower = model.encoder if kind == "t5" else model
    close(encoder(["a cat"]).pooled, tower(torch.tensor(ids)).last_hidden_state.mean(1))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_two_towers_of_transformers(tmp_path, kind, capfd):
    model, name = save(kind, tmp_path)
    images = torch.rand(2, 3, 16, 16)
    capfd.readouterr()
    state = torch.get_rng_state()
    text, image = load_encoder_pair(name, name)
    assert torch.equal(torch.get_rng_state(), state)
    assert capfd.readouterr() == ("", "")
    assert share_space(name, name)
    check_text_contract(text)
    ids = torch.tensor(tokenizer()(["a cat"], padding="max_length", max_length=20)["input_ids"])
    close(text(["a cat"]).pooled, model.get_text_features(ids).pooler_output)
    close(image(images), model.get_image_features((images - 0.5) / 0.25).pooler_output)
    assert load_image_encoder(name, size=32)(images).shape == (2, image.width)


def test_a_lone_clip_tower_keeps_its_projection(tmp_path):
    model, name = save("clip_text", tmp_path)
    ids = torch.tensor(tokenizer()(["a cat"])["input_ids"])
    close(load_text_encoder(name).pooled(["a cat"]), model(ids).text_embeds)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_image_models(tmp_path, kind):
    model, name = save(kind, tmp_path)
    encoder = load_image_encoder(name)
    images = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    output = model.base_model((images / 255 - 0.5) / 0.25)
    expected = output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output.flatten(1)
    close(encoder(images), expected)
    padded = encoder(torch.nn.functional.pad(images / 255, (4, 4)))
    assert torch.allclose(padded, expected, atol=1e-4) == (kind == "resnet") != encoder.squashes
    assert load_image_encoder(name, size=24)(images).shape == (2, 16)
    assert not share_space(name, name)


def test_vit_mae_sees_every_patch(tmp_path):
    model, name = save("mae", tmp_path)
    encoder, images = load_image_encoder(name), torch.rand(2, 3, 16, 16)
    state = torch.get_rng_state()
    assert torch.equal(encoder(images), encoder(images))
    assert torch.equal(torch.get_rng_state(), state)
    model.config.mask_ratio = 0.0
    close(encoder(images), model((images - 0.5) / 0.25).last_hidden_state[:, 0])
    assert load_image_encoder(name, size=24)(images).shape == (2, 16)


@pytest.mark.parametrize("library", ["transformers", "open_clip"])
def test_siglip_sees_the_whole_image_as_its_own_processor_does(tmp_path, library):
    image = Image.linear_gradient("L").rotate(90).resize((96, 32)).convert("RGB")
    if library == "transformers":
        model, name = save("siglip", tmp_path)
        processor = hf.SiglipImageProcessor(size={"height": 16, "width": 16})
        processor.save_pretrained(tmp_path)
        expected = model.get_image_features(**processor(image, return_tensors="pt")).pooler_output
    else:
        model, name = save_open_clip(tmp_path, resize_mode="squash")
        expected = model.encode_image(
            open_clip.create_model_and_transforms(name[10:])[2](image)[None]
        )
    encoder = load_image_encoder(name)
    row = ImageTransform(16, squash=encoder.squashes)(Sample("", lambda _: image), None)
    for pixels in (np.array(image).transpose(2, 0, 1), row["image"]):
        torch.testing.assert_close(
            encoder(torch.from_numpy(pixels)[None]), expected, atol=0.02, rtol=0
        )


def test_mammut_as_a_text_encoder(tmp_path):
    config = open_clip.get_model_config("mammut_ViT-L-14")
    if config is None:
        pytest.skip("this open_clip has no MaMMUT")
    config["embed_dim"] = 8
    config["vision_cfg"] |= OPEN_CLIP["vision_cfg"]
    config["multimodal_cfg"] |= OPEN_CLIP["text_cfg"] | {"layers": 2}
    model = open_clip.MaMMUT(**config).eval()
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    text, image = load_encoder_pair(*[f"open_clip:local-dir:{tmp_path}"] * 2)
    check_text_contract(text)
    close(
        text.pooled(["a cat"]),
        model.encode_text(open_clip.tokenize(["a cat"], 20), normalize=False),
    )
    assert image.width == text.width == 8


@pytest.mark.parametrize("prefix", ["", "open_clip:hf-hub:"])
def test_a_revision_chooses_the_snapshot(tmp_path, monkeypatch, prefix):
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    expected = {}
    for revision, commit in (("main", "1" * 40), ("v1", "2" * 40)):
        (folder := tmp_path / "models--a--b" / "snapshots" / commit).mkdir(parents=True)
        (folder.parents[1] / "refs").mkdir(exist_ok=True)
        (folder.parents[1] / "refs" / revision).write_text(commit)
        name = save_open_clip(folder)[1] if prefix else save("clip", folder)[1]
        expected[revision] = load_text_encoder(name).pooled(["a cat"])
    text, _ = load_encoder_pair(*[f"{prefix}a/b@v1"] * 2)
    close(text.pooled(["a cat"]), expected["v1"])
    assert not torch.allclose(expected["v1"], expected["main"], atol=0.01)


@pytest.mark.parametrize("custom_text", [False, True])
def test_open_clip_pair_is_read_once(tmp_path, monkeypatch, custom_text):
    model, name = save_open_clip(tmp_path, custom_text)
    created, create = [], open_clip.create_model
    monkeypatch.setattr(
        open_clip, "create_model", lambda *a, **k: created.append(a) or create(*a, **k)
    )
    text, image = load_encoder_pair(name, name)
    assert len(created) == 1
    check_text_contract(text)
    ids = open_clip.tokenize(["a cat", ""], 20)
    close(text.pooled(["a cat", ""]), model.encode_text(ids))
    close(encode_clip_text(model, ids).sequence, text(["a cat", ""]).sequence)
    images = torch.rand(2, 3, 16, 16)
    close(image(images), model.encode_image((images - 0.5) / 0.25))


def test_clip_text_matches_the_original_paella():
    """Its "square" batch has as many captions as tokens, where swapped axes raise no error."""
    text_cfg = {"context_length": 9, "vocab_size": 50, "width": 16, "heads": 2, "layers": 2}
    clip = open_clip.CLIP(**OPEN_CLIP | {"text_cfg": text_cfg}).eval()
    for name, tensor in clip.state_dict().items():
        tensor.copy_(seeded_weight("paella-clip_text-a", name, tensor.shape))
    case = np.load(Path(__file__).parents[1] / "cases" / "clip_text.npz")
    for batch in ("few", "square"):
        features = encode_clip_text(clip, torch.from_numpy(case[batch]))
        close(features.pooled.numpy(), case[f"{batch}_pooled"])
        close(features.sequence.numpy(), case[f"{batch}_sequence"])


def test_open_clip_weights_file_and_unused_towers(tmp_path, monkeypatch):
    save_open_clip(tmp_path)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", OPEN_CLIP)
    name = f"open_clip:Tiny/{tmp_path}/open_clip_model.safetensors"
    towers, create = [], open_clip.create_model

    def watch(*args, **kwargs):
        clip = create(*args, **kwargs)
        towers.extend([weakref.ref(clip.transformer), weakref.ref(clip.visual)])
        return clip

    monkeypatch.setattr(open_clip, "create_model", watch)
    text, image = load_text_encoder(name, max_length=9), load_image_encoder(name, size=32)
    gc.collect()
    assert [tower() is not None for tower in towers] == [True, False, False, True]
    assert (text.length, image.size, image.width) == (9, 32, 12)


def test_missing_parts_are_never_made_up(tmp_path):
    _, name = save("bert", tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").unlink(missing_ok=True)
    with pytest.raises(UserError, match="tokenizer"):
        load_text_encoder(name)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["embeddings.word_embeddings.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="word_embeddings"):
        load_text_encoder(name)
    _, name = save_open_clip(tmp_path)
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    with pytest.raises(UserError, match="with its weights"):
        load_image_encoder(name)


def test_wrong_names_modalities_and_sizes(tmp_path):
    bert, vit = save("bert", tmp_path / "a")[1], save("vit", tmp_path / "b")[1]
    for call, message in [
        (lambda: load_image_encoder(bert), "bert model.*image encoder"),
        (lambda: load_text_encoder(vit), "vit model.*text encoder"),
        (lambda: load_image_encoder(vit, size=20), "multiple of 8"),
        (lambda: load_image_encoder("demo", size=8), "from 16"),
        (lambda: load_text_encoder(str(tmp_path / "absent")), "no such folder"),
        (lambda: load_text_encoder("open_clip:ViT-B-32"), "names no weights"),
        (lambda: load_text_encoder("open_clip:ViT-B-32/laion"), "laion2b_s34b_b79k"),
        (lambda: load_text_encoder("open_clip:ViT-Q/openai"), "no architecture"),
        (lambda: require("no_such_module", "some-extra"), "pip install some-extra"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_a_folder_cannot_bring_its_own_code(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="never run"):
        load_text_encoder(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_fetching_gives_one_paragraph(capsys):
    with pytest.raises(UserError) as caught, fetching("./model", "codec"):
        print("chatter")
        raise OSError("Bad header.\n\nMany more lines")
    assert str(caught.value).startswith("Cannot load the codec './model': Bad header. Check")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("name", ["some/model", "open_clip:hf-hub:some/model"])
def test_an_unreachable_hub_gives_a_way_out(name, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr(hub, "ENDPOINT", address)
        monkeypatch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/{filename}")
        monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", False)
        close_session()
        with pytest.raises(UserError, match=r"some/model.*another machine"):
            load_image_encoder(name)


def published(name):
    try:
        with fetching(name, "model"):
            hf.AutoConfig.from_pretrained(name)
    except UserError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    return name


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
def test_published_text_models(name):
    encoder = load_text_encoder(published(name))
    check_text_contract(encoder)
    dog, puppy, tax = encoder.pooled(["a dog on the grass", "a puppy on a lawn", "income tax law"])
    assert torch.cosine_similarity(dog, puppy, 0) > torch.cosine_similarity(dog, tax, 0) + 0.2


def test_published_dinov2():
    name = published("facebook/dinov2-small")
    encoder = load_image_encoder(name)
    assert (encoder.size, encoder.width) == (224, 384)
    sample = Scenes(224)[0].image()
    batch = hf.AutoImageProcessor.from_pretrained(name)(
        sample, do_resize=False, return_tensors="pt"
    )
    expected = hf.AutoModel.from_pretrained(name)(**batch).pooler_output
    close(encoder(torch.from_numpy(np.array(sample)).permute(2, 0, 1)[None]), expected)


def test_a_caption_that_is_not_unicode_is_refused_by_name():
    with pytest.raises(UserError, match=r"broken \\ud800 text"):
        load_text_encoder("demo")(["a cat", "broken \ud800 text"])
