"""What a run starts from: its data, and a model whose widths fit that data."""

from dataclasses import asdict, fields, replace

from gencore.console import say
from gencore.data import IndexedSource
from gencore.processes import World
from gencore.runs import Run, SavedModel, load_weights
from prior.config import Config, ModelConfig
from prior.data.embedding_space import EmbeddingSpace
from prior.data.pairs import ENCODER_KEYS, EncodedPairs, Pairs, open_pairs
from prior.method.model import PriorModel
from prior.pipeline import read_prior


def model_and_pairs(run: Run[Config], world: World) -> tuple[PriorModel, Pairs, Config]:
    """Also returns the settings, with what was left open or came from `init_from` filled in."""
    config = run.config
    config.require_data()
    start = read_prior(config.init_from) if config.init_from and run.is_new else None
    if start is not None:
        config = _shaped_like(start, config)
        say(f"Starting from {config.init_from}, with its sizes and its scaling of embeddings.")

    space = EmbeddingSpace(**{f.name: getattr(config, f.name) for f in fields(EmbeddingSpace)})
    pairs = open_pairs(
        config.data, config.source, space, world, keep=config.filter, preset=config.preset
    )
    config = config.with_length(pairs.source.sample_count())
    image_dim, text_dim = pairs.widths()
    world.seed(config.seed)
    model = PriorModel(image_dim, text_dim, **asdict(config.model))
    if start is not None:
        pairs.require_widths(start.description["sizes"])
        load_weights(model, start.tensors, str(config.init_from))
    if config.cache and isinstance(pairs, EncodedPairs) and isinstance(pairs.source, IndexedSource):
        with run.caching(pairs.source) as (folder, ranks, part):
            pairs = pairs.cached(folder, ranks, part, workers=config.workers)
    say(f"{sum(p.numel() for p in model.parameters()):,} parameters.")
    return model.to(world.device), pairs, replace(config, **asdict(pairs.space))


def _shaped_like(start: SavedModel, config: Config) -> Config:
    """Other encoders may be named, if their widths fit; all else is the earlier model's."""
    sizes, space = start.description["sizes"], start.description["space"]
    named = {key: getattr(config, key) for key in ENCODER_KEYS if getattr(config, key)}
    shape = {field.name: sizes[field.name] for field in fields(ModelConfig)}
    return config.adopt({"model": shape, **space, **named}, str(config.init_from))
