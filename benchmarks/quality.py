"""How good are the pictures after the same time? Prints the figures of docs/quality.md as JSON.

    python benchmarks/quality.py cifar10 mdt-latent/modern seqaware-ddpm/small runs/mine

DATA has the folders train/ and test/, each with a folder for each class unless the models are
unconditional. A name in RECIPES is trained first, on one thread; any other name is a trained model.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore.data import ImageTransform, open_source, scan
from gencore.evaluation import frechet_distance, load_features
from gencore.pictures import save_grid, to_uint8
from gencore.runs import read_model

RECIPES = {
    "mdt-latent/modern": "--preset modern",
    "mdt-latent/small": "--preset small",
    # TREAD's optimizer, noise levels and sampler, with the network of small.
    "mdt-latent/original": "--preset small --optimizer adamw --lr 1e-4 --betas 0.9 0.999 "
    "--warmup-steps 0 --cooldown None --max-grad-norm None --p-mean -1.2 --no-bold-positions "
    "--eval.num-steps 40",
    "seqaware-ddpm/modern": "--preset modern",
    "seqaware-ddpm/small": "--preset small --optim.cooldown-share 0.5",
    # Those of diffusers' train_unconditional.py, with a linear decay in place of its cosine.
    "seqaware-ddpm/diffusers": "--preset small --lamda 0 --optim.optimizer AdamW --lr 1e-4 "
    "--optim.beta1 0.95 --optim.beta2 0.999 --optim.weight-decay 1e-6 --warmup-steps 500 "
    "--optim.cooldown-share 1 --sampling.sample-type ddpm_noisy --sampling.skip-type uniform "
    "--sampling.timesteps 1000 --sample-every 0",
    "paella/modern": "--preset modern",
    "vqvae-hpu/modern": "--preset modern",
    "vqvae-hpu/small": "--preset small",
}
# One self-supervised transformer and one supervised convolutional network, with their input sides.
NETWORKS = {"dinov2": 56, "timm/resnet18.a1_in1k": 64}
IMAGE_SIZE, REFERENCE_COUNT, SHOWN = 32, 2000, 10


class Judge:
    """The distance to the test images in one network's features, and a linear probe on them."""

    def __init__(self, name: str, data: Path, count: int, cache: Path) -> None:
        self.features = load_features(name, size=NETWORKS[name])
        file = cache / f"{data.name}-{self.features.label}-{count}.pt"
        if not file.exists():
            sets = self.read(data / "test", REFERENCE_COUNT), self.read(data / "train", count)
            torch.save(sets, file)
        (self.reference, labels), (real, real_labels) = torch.load(file)

        self.mean, self.deviation = self.reference.mean(0), self.reference.std(0) + 1e-6
        x, targets = (self.reference - self.mean) / self.deviation, F.one_hot(labels).double()
        penalty = x.shape[1] * torch.eye(x.shape[1])
        self.probe = torch.linalg.solve(x.T @ x + penalty, x.T @ (targets - targets.mean(0)))
        self.real_distance, self.real_accuracy = (
            self.distance(real),
            self.accuracy(real, real_labels),
        )

    def read(self, folder: Path, count: int) -> tuple[Tensor, Tensor]:
        crop = ImageTransform(IMAGE_SIZE)
        batches = scan(
            open_source(str(folder)),
            lambda sample, rng: crop(sample, rng) | {"label": sample.label or 0},
            batch_size=100,
            limit=count,
        )
        rows, labels = zip(*((self.features(b["image"]), b["label"]) for b in batches), strict=True)
        return torch.cat(rows).double(), torch.cat(labels)

    def distance(self, rows: Tensor) -> float:
        return float(
            frechet_distance(rows.mean(0), rows.T.cov(), self.mean, self.reference.T.cov())
        )

    def accuracy(self, rows: Tensor, labels: Tensor) -> float:
        found = ((rows - self.mean) / self.deviation @ self.probe).argmax(1)
        return float((found == labels).double().mean())

    def score(self, images: Tensor, labels: Tensor | None) -> dict[str, float]:
        """The distance above that of as many training images, and accuracy as a share of theirs."""
        rows = torch.cat([self.features(part) for part in images.split(100)]).double()
        scores = {"distance": self.distance(rows) - self.real_distance}
        if labels is not None:
            scores["class"] = self.accuracy(rows, labels) / self.real_accuracy
        return {f"{key}_{self.features.label}": round(value, 3) for key, value in scores.items()}


def trained(case: str, args: argparse.Namespace) -> Path:
    if Path(case).exists():
        return Path(case)
    package, recipe = case.split("/")
    run_dir = args.out / f"{args.data.name}-{package}-{recipe}-{args.time_budget}-{args.seed}"
    flags = [*RECIPES[case].split(), "--data", args.data / "train", "--image-size", IMAGE_SIZE]
    flags += ["--time-budget", args.time_budget, "--seed", args.seed, "--run-dir", run_dir]
    command = [sys.executable, "-m", f"{package.replace('-', '_')}.train", *map(str, flags)]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return run_dir


def generate(
    package: str, model: Any, classes: list[str], args: argparse.Namespace
) -> tuple[Tensor, Tensor | None]:
    """Images and the classes that they were asked to show, with the run's own sampler."""
    options = {key: value for key in ("sampler", "steps", "guidance") if (value := vars(args)[key])}
    if package == "seqaware-ddpm":
        return model.generate(num=args.num, **options), None
    each = args.num // len(classes)
    labels = torch.arange(len(classes)).repeat_interleave(each)
    return model.generate(classes, num=each, **options), labels


def reconstruct(model: Any, folder: Path, count: int) -> tuple[Tensor, float]:
    """Reconstructions of that folder's images, and their mean PSNR."""
    crop = ImageTransform(IMAGE_SIZE)
    batches = scan(open_source(str(folder)), crop, batch_size=100, limit=count)
    originals = torch.cat([batch["image"] for batch in batches]) / 255
    decoded = [model.decode(*model.encode(2 * part - 1)) for part in originals.split(100)]
    images = to_uint8((torch.cat(decoded) + 1) / 2)
    errors = (images / 255 - originals).square().mean((1, 2, 3))
    return images, round(float(-10 * errors.log10().mean()), 2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("cases", nargs="*", default=list(RECIPES))
    parser.add_argument("--time-budget", default="10m")
    parser.add_argument("--seed", type=int, default=0, help="of training")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"), help="for runs and grids")
    parser.add_argument("--num", type=int, default=1000, help="samples to score")
    for name, kind in {"sampler": str, "steps": int, "guidance": float}.items():
        parser.add_argument(f"--{name}", type=kind, help="in place of each run's own")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    classes = list(open_source(str(args.data / "test")).classes)
    judges = [Judge(name, args.data, args.num, args.out) for name in NETWORKS]
    for case in args.cases:
        path = trained(case, args)
        saved = read_model(path, None)
        assert saved is not None, f"{path} is not a run or an export"
        model = importlib.import_module(saved.package.replace("-", "_")).load(path)
        if saved.package == "vqvae-hpu":
            # The distance is that of the same training images as stand for the real ones.
            images, labels = reconstruct(model, args.data / "train", args.num)[0], None
            scores = {"test_psnr": reconstruct(model, args.data / "test", args.num)[1]}
        else:
            (images, labels), scores = generate(saved.package, model, classes, args), {}
        rows = images.unflatten(0, (len(classes) or SHOWN, -1))[:, :SHOWN].flatten(0, 1)
        save_grid(rows, args.out / f"{path.name}.png", [] if labels is None else classes)
        scores |= {k: v for judge in judges for k, v in judge.score(images, labels).items()}
        print(
            json.dumps({"case": case, "step": saved.step, "sample_count": len(images), **scores}),
            flush=True,
        )


if __name__ == "__main__":
    main()
