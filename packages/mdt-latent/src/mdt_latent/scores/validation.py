"""`val_loss`: the training objective on held-out latents, without augmentation or REPA."""

from typing import Any

from torch import Tensor, nn

from gencore import UserError
from gencore.data import DataOptions, open_source
from gencore.processes import World
from gencore.runs import Run, Validation, ValidationData
from mdt_latent.build import Setup
from mdt_latent.config import Config
from mdt_latent.data.open import demo_scenes
from mdt_latent.data.transforms import LatentTransform


def make_validation(run: Run[Config], world: World, setup: Setup) -> Validation:
    data, condition = setup.data, setup.data.conditioner.condition
    transform = LatentTransform(
        data.transform.content, data.transform.num_classes, condition=condition
    )

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        return {"latents": data.latents(batch), "labels": data.labels(batch)}

    def open_held_out(name: str | None, options: DataOptions) -> ValidationData:
        if name is None:
            scenes = demo_scenes(setup.config.image_size, condition, split="held_out")
            return ValidationData(scenes, transform, encode=encode)
        source = open_source(name, options, need=(), split="held_out")
        theirs, ours = list(source.classes), list(data.space.classes)
        if ours and theirs != ours[: len(theirs)]:
            raise UserError(
                f"{source.name} has other classes than the training data: {theirs[:9]}."
            )
        return ValidationData(source, transform, encode=encode)

    def loss(model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return setup.objective(model, batch["latents"], batch["labels"])["loss"]

    training = ValidationData(data.source, transform, encode=encode)
    return Validation(run, world, training, open_held_out, loss)
