"""How good is a model of pairs on held-out ones? Prints the figures of docs/results.md as JSON.

    python benchmarks/pairs.py runs/facades facades/test --sheet facades.png

The model draws once for each pair. The conditions themselves are scored too, as the baseline.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mdt_latent
from gencore.data import DataOptions, open_source
from gencore.evaluation import frechet_distance, load_features, psnr
from gencore.pictures import grid, save_picture, with_channels
from gencore.settings import updated
from mdt_latent.evaluate import read_pairs

NETWORKS = {"dinov2": 56, "timm/resnet18.a1_in1k": 64}  # as in quality.py
SHOWN = 10


def own_is_nearest(samples: Tensor, real: Tensor) -> float:
    """By the correlation of grey pictures at 64 px, each less its 9 × 9 mean."""

    def detail(images: Tensor) -> Tensor:
        grey = F.interpolate(with_channels(images / 255, 1), 64, mode="area")
        fine = (grey - F.avg_pool2d(grey, 9, 1, 4, count_include_pad=False)).flatten(1)
        return F.normalize(fine - fine.mean(1, keepdim=True))

    nearest = (detail(samples) @ detail(real).T).argmax(1)
    return float((nearest == torch.arange(len(real))).double().mean())


def distances(sets: dict[str, Tensor], real: Tensor) -> dict[str, float]:
    scores = {}
    for network, side in NETWORKS.items():
        features = load_features(network, size=side)

        def statistics(images: Tensor, features: Any = features) -> tuple[Tensor, Tensor]:
            rows = torch.cat([features(part) for part in images.split(100)]).double()
            return rows.mean(0), rows.T.cov()

        reference = statistics(real)
        for name, images in sets.items():
            distance = frechet_distance(*statistics(images), *reference)
            scores[f"{features.label}_of_{name}"] = float(distance)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("data", help="held-out pictures, laid out as the training data was")
    parser.add_argument("--num", type=int, default=500)
    parser.add_argument("--guidance", type=float)
    parser.add_argument("--sheet", type=Path, help="a picture of ten pairs, evenly spaced")
    args = parser.parse_args()

    model = mdt_latent.load(args.model)
    if (pair := model.condition.pair) is None:
        parser.error(f"{args.model} was not trained on pairs")
    source = open_source(args.data, updated(DataOptions(), {"pairs": pair.half}))
    labels, _, real = read_pairs(source, None, model, args.num)
    assert real is not None
    samples, given = model.generate(labels=labels, guidance=args.guidance), with_channels(labels, 3)
    scores = {"own_is_nearest": own_is_nearest(samples, real)}
    scores["psnr"] = float(psnr(samples, real).mean())
    if pair.made_by == "gray":
        scores["psnr_of_grey"] = float(psnr(with_channels(samples, 1), labels).mean())
    if pair.made_by:
        scores |= distances({"samples": samples, "conditions": given}, real)
    if args.sheet:
        rows = torch.cat([one[:: -(-len(one) // SHOWN)] for one in (given, samples, real)])
        names = ["condition", "sample", "real"]
        save_picture(grid(rows, columns=len(rows) // 3, row_labels=names), args.sheet)
    print(json.dumps({"pairs": len(real)} | {key: round(x, 3) for key, x in scores.items()}))


if __name__ == "__main__":
    main()
