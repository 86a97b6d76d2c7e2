"""Pictures and scores during training. They draw nothing from the generators of training."""

from gencore.data import DataOptions, Source
from gencore.pictures import grid
from gencore.processes import World
from gencore.runs import Log
from seqaware_ddpm.config import Config
from seqaware_ddpm.pipeline import Diffuser
from seqaware_ddpm.scores.evaluator import make_scorer, open_reference, oracle_scores

_LARGE_FOR_A_CPU = 5_000_000  # parameters; at 35 million, 64 samples take a core three minutes


class Monitor:
    """Make it, and call its methods, on every rank."""

    def __init__(self, model: Diffuser, source: Source, config: Config, world: World) -> None:
        self._config, self._world, self._sampling = config, world, model.design.sampler()
        settings, size = config.evaluation, config.model.image_size
        if config.sample_every or settings.every:
            model.check_sampler(self._sampling)
        if settings.every:
            other = settings.reference
            reference = open_reference(other, DataOptions(), size) if other else source
            self._scorer = make_scorer(reference, settings, config.model, world)

    def show(self, model: Diffuser, step: int, log: Log) -> None:
        """A grid of the same seeds each time. The demo's last score counts more of them."""
        config = self._config
        shown = 16 if _is_slow_to_sample(model) else 64
        is_demo = config.data is None
        count = config.evaluation.num if is_demo and step == config.max_steps else shown
        images = model.sample_all(range(count), self._sampling, self._world)
        log.picture(step, grid(images[:shown]))
        if is_demo:
            log.scores(oracle_scores([images], self._world.alone()))

    def score(self, model: Diffuser, log: Log) -> None:
        share = model.sample_share(range(self._config.evaluation.num), self._sampling, self._world)
        log.scores(self._scorer.score(images for _, images in share))


def _is_slow_to_sample(model: Diffuser) -> bool:
    is_large = sum(weight.numel() for weight in model.parameters()) > _LARGE_FOR_A_CPU
    return model.image_size > 64 or (is_large and model.device.type == "cpu")
