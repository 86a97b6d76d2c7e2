"""`val_loss`: the plain error of the predicted noise, so that runs with any λ can be compared."""

from torch import Tensor

from gencore.data import DataOptions, Source
from gencore.processes import World
from gencore.runs import Run, Validation, ValidationData
from seqaware_ddpm.config import Config
from seqaware_ddpm.data.images import Squares, open_images
from seqaware_ddpm.method.noise_schedule import alpha_bars
from seqaware_ddpm.method.objective import SequenceObjective
from seqaware_ddpm.pipeline import Diffuser


def make_validation(run: Run[Config], world: World, model: Diffuser, source: Source) -> Validation:
    squares = Squares(model.image_size, channels=model.in_channels)
    objective = SequenceObjective(alpha_bars(model.betas).to(world.device), lamda=0)

    def open_held_out(data: str | None, options: DataOptions) -> ValidationData:
        return ValidationData(open_images(data, options, model.image_size, held_out=True), squares)

    def loss(average: Diffuser, batch: dict[str, Tensor]) -> Tensor:
        return objective(average.noise_predictor(average), model.from_bytes(batch["image"]))["loss"]

    return Validation(run, world, ValidationData(source, squares), open_held_out, loss)
