"""`val_loss`: the training objective on held-out latents, without augmentation or REPA."""

from typing import Any

from torch import Tensor, nn

from gencore import UserError
from gencore.data import DataOptions, open_source
from gencore.demo import Scenes
from gencore.processes import World
from gencore.runs import Run, Validation, ValidationData
from mdt_latent.build import Setup
from mdt_latent.config import Config
from mdt_latent.data.transforms import LatentTransform


def make_validation(run: Run[Config], world: World, setup: Setup) -> Validation:
    data = setup.data
    transform = LatentTransform(data.transform.content, data.transform.num_classes)

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        labels = {"label": batch["label"]} if "label" in batch else {}
        return {"latents": data.latents(batch), **labels}

    def open_held_out(name: str | None, options: DataOptions) -> ValidationData:
        if name is None:
            scenes = Scenes(setup.config.image_size, split="held_out")
            return ValidationData(scenes, transform, encode=encode)
        source = open_source(name, options, need=(), split="held_out")
        theirs, ours = list(source.classes), list(data.space.classes)
        if ours and theirs != ours[: len(theirs)]:
            raise UserError(
                f"{source.name} has other classes than the training data: {theirs[:9]}."
            )
        return ValidationData(source, transform, encode=encode)

    def loss(model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return setup.objective(model, batch["latents"], batch.get("label"))["loss"]

    training = ValidationData(data.source, transform, encode=encode)
    return Validation(run, world, training, open_held_out, loss)
