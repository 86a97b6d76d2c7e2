"""Pictures and scores during training. They draw nothing from the generators of training."""

from collections.abc import Iterator

from torch import Tensor, nn

from gencore.commands import gathered, score_images
from gencore.data import DataOptions, Source
from gencore.pictures import grid
from gencore.processes import World
from gencore.runs import Log
from seqaware_ddpm.config import Config
from seqaware_ddpm.evaluate import judged, make_scorer, own_batches, real_images
from seqaware_ddpm.pipeline import Network, Pipeline

_LARGE_FOR_A_CPU = 5_000_000  # parameters; at 35 million, 64 samples take a core three minutes


class Monitor:
    """Make it, and call its methods, on every rank."""

    def __init__(
        self, model: Network, source: Source, config: Config, world: World, guide: nn.Module | None
    ) -> None:
        self._config, self._world, self._guide = config, world, guide
        design, settings = config.design(), config.evaluation
        if config.sample_every or settings.every:
            Pipeline(model, design).check_sampler(design.sampler())
        if settings.every:
            other = settings.reference
            reference = real_images(other, DataOptions(), model.image_size) if other else source
            self._scorer = make_scorer(reference, settings, design.model, world)
        is_large = sum(weight.numel() for weight in model.parameters()) > _LARGE_FOR_A_CPU
        is_slow = model.image_size > 64 or (is_large and world.device.type == "cpu")
        self._shown = 16 if is_slow else 64

    def show(self, network: Network, step: int, log: Log) -> None:
        """A grid of the same seeds each time. The demo's last score counts more of them."""
        config, is_demo = self._config, self._config.data is None
        count = config.evaluation.num if is_demo and step == config.max_steps else self._shown
        images = gathered([batch.cpu() for batch in self._draw(network, count)], self._world)
        log.picture(step, grid(images[: self._shown]))
        if is_demo:
            log.scores(score_images(judged([images]), self._world.alone()))

    def score(self, network: Network, step: int, log: Log) -> None:
        log.scores(self._scorer.score(self._draw(network, self._config.evaluation.num)))

    def _draw(self, network: Network, count: int) -> Iterator[Tensor]:
        model = Pipeline(network, self._config.design(), self._guide)
        return own_batches(model, range(count), model.design.sampler(), self._world)
