"""Scores and pictures during training."""

from gencore.console import say
from gencore.data import scan, to_device
from gencore.processes import World
from gencore.runs import Run
from gencore.training import EMA
from vqvae_hpu.build import open_data, steps_per_epoch
from vqvae_hpu.config import Config
from vqvae_hpu.data.open import Dataset
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.scores.evaluator import Scores, picture, stages
from vqvae_hpu.vqgan import VQGAN

_ROWS = 8


class Monitor:
    """Holds this rank's share of a fixed set of images."""

    def __init__(self, gan: VQGAN, training: Dataset, config: Config, world: World) -> None:
        self._perceptual, self._config, self._world = gan.perceptual, config, world
        self._every = 0
        if config.val_interval:
            self._every = max(1, round(config.val_interval * steps_per_epoch(training, config)))
        if not (self._every or config.sample_every):
            return
        dataset = open_data(config, config.val_data or config.data, held_out=True)
        self._is_demo = dataset.transform.layout == "demo"
        splits = (training.source.split or "").split("+")
        if not config.val_data and (dataset.source.split or "") in splits:
            say("Validating on training images. Give others with --val-data.")
        size = config.device_batch_size or max(1, config.global_batch_size // world.size)
        on_host = World(world.rank, world.size)
        self._batches = list(
            scan(
                dataset.source,
                dataset.transform,
                on_host,
                batch_size=size,
                limit=config.val_samples,
            )
        )

    def run_if_due(self, ema: EMA[VQVAE], run: Run[Config], step: int) -> None:
        """Call on every rank."""
        shows = run.is_due(step, self._config.sample_every)
        if shows or run.is_due(step, self._every):
            with run.stop.cutting_short():
                self._validate(ema.module(), run, step, shows)

    def _validate(self, vqvae: VQVAE, run: Run[Config], step: int, shows: bool) -> None:
        world = self._world
        scores = Scores(vqvae, world, self._perceptual, is_demo=self._is_demo)
        for batch in self._batches:
            scores.add(to_device(batch, world.device))
        run.log.scores({k: v for k, v in scores.total().items() if isinstance(v, float)})
        if shows and world.is_main and self._batches:
            first = {name: values[:_ROWS] for name, values in self._batches[0].items()}
            with world.autocast():
                rows = stages(vqvae, to_device(first, world.device))
            run.log.picture(step, picture(rows), "scales")
