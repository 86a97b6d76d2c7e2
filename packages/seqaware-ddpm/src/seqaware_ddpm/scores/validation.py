"""`val_loss`: the plain error of the predicted noise, so that runs with any λ can be compared."""

from torch import Tensor

from gencore.data import DataOptions, Source
from gencore.processes import World
from gencore.runs import Run, Validation, ValidationData
from seqaware_ddpm.config import Config
from seqaware_ddpm.data.images import Squares, open_images
from seqaware_ddpm.method.noise_schedule import alpha_bars
from seqaware_ddpm.method.objective import SequenceObjective
from seqaware_ddpm.pipeline import Network
from seqaware_ddpm.process import Process


def make_validation(run: Run[Config], world: World, process: Process, source: Source) -> Validation:
    sizes = process.design.model
    squares = Squares(sizes.image_size, channels=sizes.channels)
    objective = SequenceObjective(alpha_bars(process.betas).to(world.device), lamda=0)

    def open_held_out(data: str | None, options: DataOptions) -> ValidationData:
        return ValidationData(open_images(data, options, sizes.image_size, held_out=True), squares)

    def loss(average: Network, batch: dict[str, Tensor]) -> Tensor:
        predictor = process.noise_predictor(average, world.device)
        return objective(predictor, process.from_bytes(batch["image"]))["loss"]

    return Validation(run, world, ValidationData(source, squares), open_held_out, loss)
