"""Pictures during training, and for the demo its score."""

from gencore.demo import CAPTIONS, oracle_accuracy
from gencore.processes import World
from gencore.runs import Log
from prior.config import Config
from prior.data.pairs import EncodedPairs, Pairs, open_pairs
from prior.gallery import BATCH, Gallery
from prior.method.model import PriorModel
from prior.pipeline import Pipeline

_ROWS, _NEIGHBOURS = 8, 5


class Preview:
    """The images nearest to the samples for a few captions: training images, or fresh scenes."""

    def __init__(self, pairs: Pairs, config: Config, world: World) -> None:
        self._space, self._is_demo = pairs.space, config.data is None
        self._gallery = None
        if world.is_main and config.sample_every:
            alone = world.alone()
            count = 128 if isinstance(pairs, EncodedPairs) else 1000
            if self._is_demo:
                pairs = open_pairs(None, config.source, pairs.space, alone, split="held_out")
                count = len(CAPTIONS)
            self._gallery = Gallery.collect(pairs.scan(alone, count))

    def show(self, model: PriorModel, step: int, log: Log) -> None:
        gallery = self._gallery
        if gallery is None:
            return
        count = len(gallery.captions)
        asked = range(count)[:: 3 if self._is_demo else max(1, count // _ROWS)]
        captions = [gallery.captions[index] for index in asked]
        samples = Pipeline(model, self._space).generate(gallery.text[list(asked)], batch_size=BATCH)
        nearest = gallery.nearest(samples, _NEIGHBOURS)
        if picture := gallery.picture(nearest[:_ROWS], captions[:_ROWS]):
            log.picture(step, picture, "nearest", has_data=True)
        if self._is_demo and gallery.thumbnails is not None:
            shown = gallery.thumbnails[nearest[:, 0]]
            log.scores({"oracle_accuracy": oracle_accuracy(shown, captions=captions)})
