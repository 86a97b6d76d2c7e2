"""The "demo" encoders: hashed words and hand-made picture features, the same on every machine."""

import hashlib
import math
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F

from gencore.demo.grid import CELLS, separate, to_cells
from gencore.demo.scenes import Scenes
from gencore.demo.vocabulary import CAPTIONS, words
from gencore.encoders.base import Device, ImageEncoder, TextEncoder, TextFeatures, Tokens
from gencore.processes import upload

_TEXT_WIDTH = 64
_TEXT_LENGTH = 16
_IMAGE_WIDTH = _TEXT_WIDTH  # as in CLIP
_IMAGE_SIZE = 32


def text_encoder(device: Device, max_length: int | None) -> TextEncoder:
    positions = np.stack([_signs(f"#{place}") for place in range(_TEXT_LENGTH)]) / 2

    def tokenize(captions: list[str]) -> list[Tokens]:
        return [[*words(caption)] for caption in captions]

    def encode(captions: list[str], length: int, pad: bool) -> TextFeatures:
        tokens = np.zeros((len(captions), length, _TEXT_WIDTH), dtype=np.float32)
        for row, caption in zip(tokens, captions, strict=True):
            for place, word in enumerate(words(caption)[:length]):
                row[place] = _signs(word)
        parts = tokens.sum(1) / math.sqrt(_TEXT_LENGTH), tokens + positions[:length]
        return TextFeatures(*(upload(torch.from_numpy(part), device) for part in parts))

    return TextEncoder("demo", encode, tokenize, max_length, _TEXT_LENGTH)


@lru_cache(maxsize=4096)
def _signs(word: str) -> np.ndarray:
    digest = hashlib.blake2b(word.encode(), digest_size=_TEXT_WIDTH // 8).digest()
    return np.unpackbits(np.frombuffer(digest, dtype=np.uint8)).astype(np.float32) * 2 - 1


def image_encoder(device: Device, size: int | None) -> ImageEncoder:
    def encode(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            mean, projection = _standardisation()
            return upload((torch.cat(_measure(pixels), dim=1) - mean) @ projection, device)

    return ImageEncoder("demo", encode, "cpu", size=size or _IMAGE_SIZE)


def _measure(images: torch.Tensor) -> list[torch.Tensor]:
    """Groups of features, each (B, n). The last is 0 for real scenes: it sees blur and noise."""
    background, foreground, share, misfit = separate(to_cells(images))
    axis = (torch.arange(CELLS) + 0.5) / CELLS * 2 - 1
    points = torch.cartesian_prod(axis, axis).flip(1)  # (256, 2) as x, y
    area = share.sum(1, keepdim=True)
    weights = share / area.clamp(min=1)
    centroid = weights @ points
    x, y = (points - centroid[:, None]).unbind(2)

    def average(values: torch.Tensor) -> torch.Tensor:
        return (weights * values).sum(1, keepdim=True)

    radius = average(x**2 + y**2).sqrt().clamp(min=0.1)
    x, y = x / radius, y / radius
    # The silhouette, centred and scaled to its radius, on 4 × 4 tiles.
    window = centroid[:, None] + 1.4 * radius[:, None] * points
    centred = F.grid_sample(
        share.view(-1, 1, CELLS, CELLS), window.view(-1, CELLS, CELLS, 2), align_corners=False
    )
    return [
        background,
        foreground,
        centroid,
        radius,
        area / radius**2,  # low for a cross
        average(x**2 * y**2).clamp(max=0.5),  # corners: least for a circle
        average(x**2 * y).clamp(-0.5, 0.5),  # a triangle's wide base
        F.avg_pool2d(centred, CELLS // 4).flatten(1),
        torch.stack([(share * (1 - share)).mean(1), misfit.mean(1)], dim=1),
    ]


@cache
def _standardisation() -> tuple[torch.Tensor, torch.Tensor]:
    """The features' mean over one scene of each caption, and the matrix that scales and mixes them.

    Each group gets a spread that keeps a change of attribute well above a scene's jitter.
    """
    scenes = Scenes(CELLS, count=len(CAPTIONS), split="held_out")
    pictures = np.stack([np.asarray(scenes[index].image()) for index in range(len(scenes))])
    *groups, flaws = _measure(torch.from_numpy(pictures).permute(0, 3, 1, 2))
    spreads = (2.2, 2.6, 3.2, 1.6, 1.2, 1.6, 1.2, 1.6)
    scales = [
        (spread / group.var(0).sum().sqrt()).expand(group.shape[1])
        for spread, group in zip(spreads, groups, strict=True)
    ]
    scale = torch.cat([*scales, torch.full((flaws.shape[1],), 40.0)])
    # Rows of a Hadamard matrix keep distances, and give every entry the same share of them.
    mixing = torch.ones(1, 1)
    while len(mixing) < _IMAGE_WIDTH:
        mixing = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), mixing)
    return torch.cat([*groups, flaws], dim=1).mean(0), scale[:, None] * mixing[: len(scale)]
