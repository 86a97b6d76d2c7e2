"""How good are the pictures after the same time? Prints the figures of docs/results.md as JSON.

    python benchmarks/quality.py cifar10 mdt-latent/modern seqaware-ddpm/small runs/mine
    python benchmarks/quality.py flowers mdt-latent/modern --size 128 --num 300 --time-budget 20m

DATA has the folders train/ and test/, each with a folder for each class unless the models are
unconditional. A name in RECIPES is trained first, on one thread and from an empty cache. Any other
name is a trained model, or a folder of another program's samples. The middle square of each picture
is judged, scaled to --size.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from gencore.data import ImageTransform, open_source, scan, square_image
from gencore.evaluation import frechet_distance, load_features, psnr
from gencore.pictures import save_grid, to_uint8
from gencore.run_folder import is_run
from gencore.runs import read_model

RECIPES = {
    "mdt-latent/modern": "--preset modern",
    "mdt-latent/pixels": "--preset modern --codec pixels",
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
# One self-supervised transformer and one supervised convolutional network. Each has its input side
# for pictures of up to 64 px, and for larger ones.
NETWORKS = {"dinov2": (56, 126), "timm/resnet18.a1_in1k": (64, 128)}
REFERENCE_COUNT, SHOWN = 2000, 10


class Judge:
    """The distance to the test images in one network's features, and a linear probe on them."""

    def __init__(self, name: str, data: Path, size: int, count: int, cache: Path) -> None:
        self.features, self.size = load_features(name, size=NETWORKS[name][size > 64]), size
        file = cache / f"{data.name}-{size}-{self.features.label}-{count}.pt"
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
        crop = ImageTransform(self.size)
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
    flags = [*RECIPES[case].split(), "--data", args.data / "train", "--image-size", args.size]
    flags += ["--time-budget", args.time_budget, "--seed", args.seed, "--run-dir", run_dir]
    command = [sys.executable, "-m", f"{package.replace('-', '_')}.train", *map(str, flags)]
    with tempfile.TemporaryDirectory() as cache:
        settings = {"OMP_NUM_THREADS": "1", "GENCORE_CACHE": cache}
        subprocess.run(command, check=True, env=os.environ | settings)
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


def read_images(folder: Path, size: int, count: int) -> Tensor:
    batches = scan(open_source(str(folder)), ImageTransform(size), batch_size=100, limit=count)
    return torch.cat([batch["image"] for batch in batches])


def squared(images: Tensor, size: int) -> Tensor:
    """uint8 (N, 3, size, size): the middle square of each image, scaled."""
    pictures = (to_pil_image(image).convert("RGB") for image in images)
    return torch.stack([torch.from_numpy(square_image(picture, size)) for picture in pictures])


def reconstruct(model: Any, originals: Tensor) -> tuple[Tensor, float]:
    """Reconstructions of uint8 images, and their mean PSNR."""
    originals = originals / 255
    decoded = [model.decode(*model.encode(2 * part - 1)) for part in originals.split(100)]
    images = to_uint8((torch.cat(decoded) + 1) / 2)
    return images, round(float(psnr(images, originals).mean()), 2)


def samples_of(
    path: Path, classes: list[str], args: argparse.Namespace
) -> tuple[Tensor, Tensor | None, dict[str, float]]:
    """Images, the classes that they were asked to show, and what else is known of their model."""
    if path.is_dir() and not is_run(path):
        return read_images(path, args.size, args.num), None, {}
    saved = read_model(path, None)
    assert saved is not None, f"{path} is not a run or an export"
    model = importlib.import_module(saved.package.replace("-", "_")).load(path)
    if saved.package != "vqvae-hpu":
        images, labels = generate(saved.package, model, classes, args)
        return squared(images, args.size), labels, {"step": saved.step}
    # The distance is that of the same training images as stand for the real ones.
    train, test = (read_images(args.data / name, args.size, args.num) for name in ("train", "test"))
    about = {"step": saved.step, "test_psnr": reconstruct(model, test)[1]}
    return reconstruct(model, train)[0], None, about


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("cases", nargs="*", default=list(RECIPES))
    parser.add_argument("--time-budget", default="10m")
    parser.add_argument("--size", type=int, default=32, help="of the pictures, in pixels")
    parser.add_argument("--seed", type=int, default=0, help="of training")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"), help="for runs and grids")
    parser.add_argument("--num", type=int, default=1000, help="samples to score")
    for name, kind in {"sampler": str, "steps": int, "guidance": float}.items():
        parser.add_argument(f"--{name}", type=kind, help="in place of each run's own")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    classes = list(open_source(str(args.data / "test")).classes)
    judges = [Judge(name, args.data, args.size, args.num, args.out) for name in NETWORKS]
    for case in args.cases:
        path = trained(case, args)
        images, labels, scores = samples_of(path, classes, args)
        rows = images.unflatten(0, (len(classes) or SHOWN, -1))[:, :SHOWN].flatten(0, 1)
        save_grid(rows, args.out / f"{path.name}.png", [] if labels is None else classes)
        scores |= {k: v for judge in judges for k, v in judge.score(images, labels).items()}
        print(json.dumps({"case": case, "sample_count": len(images), **scores}), flush=True)


if __name__ == "__main__":
    main()
