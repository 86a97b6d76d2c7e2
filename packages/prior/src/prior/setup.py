"""What a run starts from: its data, and a model whose widths fit that data."""

from dataclasses import asdict, fields, replace

from gencore import UserError
from gencore.console import say
from gencore.data import IndexedSource
from gencore.processes import World
from gencore.runs import Run, load_weights
from prior.config import Config, ModelConfig
from prior.model import PriorModel
from prior.pairs import ENCODER_KEYS, EncodedPairs, Pairs, open_pairs
from prior.space import Space
from prior.trained import read_prior


def model_and_pairs(run: Run[Config], world: World) -> tuple[PriorModel, Pairs, Config]:
    """Also returns the settings, with what was left open or came from `init_from` filled in."""
    config = run.config
    if config.data is None and config.preset != "demo":
        raise UserError(f"The preset {config.preset} needs --data. Without data, use the demo.")
    space = Space(**{field.name: getattr(config, field.name) for field in fields(Space)})
    start = read_prior(config.init_from) if config.init_from and run.is_new else None
    if start is not None:
        sizes = start.description["sizes"]
        shape = ModelConfig(sizes["hidden_dim"], sizes["time_dim"], sizes["num_blocks"])
        config = replace(config, model=shape)
        named = {key: getattr(space, key) for key in ENCODER_KEYS if getattr(space, key)}
        space = Space(**start.description["space"] | named)
        say(f"Starting from {config.init_from}, with its sizes and its scaling of embeddings.")

    pairs = open_pairs(
        config.data, config.source, space, world, keep=config.filter, preset=config.preset
    )
    image_dim, text_dim = pairs.widths()
    world.seed(config.seed)
    model = PriorModel(image_dim, text_dim, **asdict(config.model))
    if start is not None:
        require_widths(start.description["sizes"], pairs)
        load_weights(model, start.tensors, str(config.init_from))
    if config.cache and isinstance(pairs, EncodedPairs) and isinstance(pairs.source, IndexedSource):
        with run.caching(pairs.source) as (folder, ranks, part):
            pairs = pairs.cached(folder, ranks, part, workers=config.workers)
    say(f"{sum(p.numel() for p in model.parameters()):,} parameters.")
    return model.to(world.device), pairs, replace(config, **asdict(pairs.space))


def require_widths(sizes: dict[str, int], pairs: Pairs) -> None:
    if pairs.widths() != (sizes["image_dim"], sizes["text_dim"]):
        raise UserError(
            f"The model works on image and text embeddings of widths {sizes['image_dim']} and "
            f"{sizes['text_dim']}, but those of {pairs.source.name} have {pairs.widths()[0]} and "
            f"{pairs.widths()[1]}. Name its encoders with --image-encoder and --text-encoder."
        )
