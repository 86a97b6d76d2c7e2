"""Scores and pictures during training."""

from gencore.console import say
from gencore.data import scan, to_device
from gencore.processes import World
from gencore.runs import Log
from vqvae_hpu.config import Config
from vqvae_hpu.data.open import Dataset, open_data, steps_per_epoch
from vqvae_hpu.evaluate import score
from vqvae_hpu.method.vqvae import VQVAE
from vqvae_hpu.pipeline import Pipeline
from vqvae_hpu.reconstruct import picture, stages
from vqvae_hpu.vqgan import VQGAN

_ROWS = 8


class Monitor:
    """Holds this rank's share of a fixed set of images."""

    def __init__(self, gan: VQGAN, training: Dataset, config: Config, world: World) -> None:
        self._perceptual, self._world = gan.perceptual, world
        self.every = 0
        """Steps between scores, beside those that come with each picture."""
        if config.val_interval:
            self.every = max(1, round(config.val_interval * steps_per_epoch(training, config)))
        if not (self.every or config.sample_every):
            return
        dataset = open_data(config, config.val_data or config.data, held_out=True)
        self._is_demo = dataset.transform.layout == "demo"
        splits = (training.source.split or "").split("+")
        if not config.val_data and (dataset.source.split or "") in splits:
            say("Validating on training images. Give others with --val-data.")
        size = config.device_batch_size or max(1, config.global_batch_size // world.size)
        on_host, limit = World(world.rank, world.size), config.val_samples
        batches = scan(dataset.source, dataset.transform, on_host, batch_size=size, limit=limit)
        self._batches = list(batches)

    def score(self, vqvae: VQVAE, step: int, log: Log) -> None:
        """Call on every rank."""
        model, world = Pipeline(vqvae), self._world
        batches = (to_device(batch, world.device) for batch in self._batches)
        scores = score(model, batches, world, self._perceptual, is_demo=self._is_demo)
        log.scores({name: value for name, value in scores.items() if isinstance(value, float)})

    def show(self, vqvae: VQVAE, step: int, log: Log) -> None:
        """The scores, and a picture of the first images after each scale. Call on every rank."""
        self.score(vqvae, step, log)
        if self._world.is_main and self._batches:
            batch = self._batches[0]
            given = [batch[name][:_ROWS] for name in ("image", "mask") if name in batch]
            with self._world.autocast():
                log.picture(step, picture(stages(Pipeline(vqvae), *given)), "scales", has_data=True)
