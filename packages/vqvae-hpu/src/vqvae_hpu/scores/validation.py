"""`val_loss`: the pixel and perceptual terms on held-out images, without the discriminator's."""

from torch import Tensor

from gencore.data import DataOptions
from gencore.processes import World
from gencore.runs import Run, Validation, ValidationData
from vqvae_hpu.build import open_data
from vqvae_hpu.config import Config
from vqvae_hpu.data.open import Dataset
from vqvae_hpu.data.transforms import images_and_masks
from vqvae_hpu.method.objective import VQGANObjective
from vqvae_hpu.method.vqvae import VQVAE


def make_validation(
    run: Run[Config], world: World, gan: VQGANObjective, training: Dataset, config: Config
) -> Validation:
    def open_held_out(data: str | None, _: DataOptions) -> ValidationData:
        dataset = open_data(config, data, held_out=True)
        return ValidationData(dataset.source, dataset.transform)

    def loss(vqvae: VQVAE, batch: dict[str, Tensor]) -> Tensor:
        return gan.generator_loss(*images_and_masks(batch), step=-1, net=vqvae).nll

    examples = ValidationData(training.source, training.transform)
    return Validation(run, world, examples, open_held_out, loss)
