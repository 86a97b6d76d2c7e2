"""An independent judge of classes: a linear classifier on the features of real images."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from gencore import UserError
from gencore.data import Source, scan
from gencore.evaluation import load_features
from gencore.processes import World
from mdt_latent.data.transforms import LatentTransform
from mdt_latent.pipeline import Pipeline

_HELD_OUT_EVERY = 5
_RIDGE = 1.0


class LinearProbe:
    """Ridge regression onto one-hot labels, fitted to four fifths of the real images."""

    def __init__(self, real: Source | Path, model: Pipeline, world: World) -> None:
        options, names, num_classes = model.options, model.space.classes, model.network.num_classes
        if isinstance(real, Path) or not num_classes:
            raise UserError("--probe needs a model with classes, and labelled images as --data.")
        if names and real.classes and list(names) != list(real.classes):
            raise UserError(f"--probe needs the model's classes, but {real.name} has others.")
        self._features = load_features(options.features, world.device, size=options.feature_size)
        self._batch_size = options.feature_batch_size
        rows, classes = [torch.empty(0, self._features.width)], [torch.empty(0, dtype=torch.int64)]
        crop = LatentTransform(model.crop(), num_classes)
        limit = options.reference_count
        for batch in scan(real, crop, world, batch_size=self._batch_size, limit=limit):
            rows.append(self._features(batch["image"]).cpu())
            classes.append(batch["label"].cpu())
        features, labels = world.concatenate(torch.cat(rows)), world.concatenate(torch.cat(classes))

        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        cut = max(1, len(order) // _HELD_OUT_EVERY)
        held_out, fitted = order[:cut], order[cut:]
        self._mean, self._spread = features[fitted].mean(0), features[fitted].std(0) + 1e-6
        x, targets = self._inputs(features[fitted]), F.one_hot(labels[fitted], num_classes).double()
        penalty = _RIDGE * x.shape[1] * torch.eye(x.shape[1], dtype=x.dtype)
        self._bias = targets.mean(0)
        self._weights = torch.linalg.solve(x.T @ x + penalty, x.T @ (targets - self._bias))
        is_right = self._predict(features[held_out]) == labels[held_out]
        self.held_out_accuracy = float(is_right.double().mean())

    def classify(self, images: Tensor) -> Tensor:
        parts = images.split(self._batch_size)
        return self._predict(torch.cat([self._features(part).cpu() for part in parts]))

    def _predict(self, features: Tensor) -> Tensor:
        return (self._inputs(features) @ self._weights + self._bias).argmax(1)

    def _inputs(self, features: Tensor) -> Tensor:
        return ((features - self._mean) / self._spread).double()
