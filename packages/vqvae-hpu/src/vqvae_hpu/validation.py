"""Scores and pictures during training."""

import copy

from gencore.console import say
from gencore.data import scan, to_device
from gencore.processes import World
from gencore.runs import Run
from gencore.training.parallel import full_tensor
from vqvae_hpu.config import Config
from vqvae_hpu.data import Dataset
from vqvae_hpu.objective import VQGAN
from vqvae_hpu.scores import Scores, picture, stages
from vqvae_hpu.setup import open_data, steps_per_epoch

_ROWS = 8


class Validation:
    """Holds this rank's share of a fixed set of images. Make it before FSDP splits the model."""

    def __init__(self, gan: VQGAN, training: Dataset, config: Config, world: World) -> None:
        self._gan, self._config, self._world = gan, config, world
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
        is_sharded = config.sharding == "fsdp" and world.size > 1
        self._vqvae = copy.deepcopy(gan.vqvae) if is_sharded else gan.vqvae

    def run_if_due(self, run: Run[Config], step: int) -> None:
        """Call on every rank."""
        shows = run.is_due(step, self._config.sample_every)
        if not (shows or run.is_due(step, self._every)):
            return
        vqvae, world = self._vqvae.eval(), self._world
        if vqvae is not self._gan.vqvae:
            vqvae.load_state_dict(
                {k: full_tensor(v) for k, v in self._gan.vqvae.state_dict().items()}
            )
        scores = Scores(vqvae, world, self._gan.perceptual, is_demo=self._is_demo)
        for batch in self._batches:
            scores.add(to_device(batch, world.device))
        run.log.scores({k: v for k, v in scores.total().items() if isinstance(v, float)})
        if shows and world.is_main and self._batches:
            first = {name: values[:_ROWS] for name, values in self._batches[0].items()}
            with world.autocast():
                rows = stages(vqvae, to_device(first, world.device))
            run.log.picture(step, picture(rows), "scales")
        vqvae.train()
