"""What a run starts from: its data, and a model that fits that data."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from gencore import UserError
from gencore.console import say, warn
from gencore.data import IndexedSource
from gencore.processes import World
from gencore.runs import Run, load_weights, read_model
from gencore.training import EMA, Updater
from mdt_latent.config import Config, ModelConfig
from mdt_latent.data import Data, open_data
from mdt_latent.model import DiT
from mdt_latent.original_files import Checkpoint, read_checkpoint
from mdt_latent.presets import SD_VAE
from mdt_latent.space import Space
from mdt_latent.tokens import TokenDropping
from mdt_latent.trained import describe, latest_in, usual_heads

_GEOMETRY = ("input_size", "in_channels", "num_classes")


@dataclass
class Setup:
    config: Config
    """With what was left open, or came from an earlier model, filled in."""
    data: Data
    model: DiT
    dropping: TokenDropping
    description: dict[str, Any]
    start: Checkpoint | None

    def hand_over(self, ema: EMA[DiT], updater: Updater) -> int:
        """Fill in the rest of the checkpoint that the run starts from. Returns the steps done."""
        start, self.start = self.start, None  # its tensors need not outlive this
        if start is None:
            return 0
        device = self.model.pos_embed.device
        average = {name: tensor.to(device) for name, tensor in start.average.items()}
        ema.load_state_dict({**average, "updates": start.updates})
        names = [name for name, p in self.model.named_parameters() if p.requires_grad]
        state = {names.index(n): s for n, s in start.optimizer_state.items() if n in names}
        updater.load_state_dict({**updater.state_dict(), "state": state, "applied": start.updates})
        return start.updates


def set_up(run: Run[Config], world: World) -> Setup:
    config = run.config
    start, origin = _find_start(run) if run.is_new else (None, "")
    if start is not None:
        config = _adopt(config, start, origin)
    data = open_data(config, world)
    config = replace(
        config,
        input_size=data.input_size,
        in_channels=data.in_channels,
        num_classes=data.rows.num_classes,
        latent_scale=data.space.latent_scale,
        max_steps=_steps_within_epochs(config, data),
    )
    if start is not None and start.updates >= config.max_steps:
        raise UserError(f"{origin} has done {start.updates} steps. Raise --max-steps above that.")

    mask_ratio, routes = config.token_dropping()
    sizes = asdict(config.model) | {key: getattr(config, key) for key in _GEOMETRY}
    if run.saved_description is not None:
        sizes = run.saved_description["sizes"]
    elif start is None and not mask_ratio:
        sizes["decoder_depth"] = 0
    sizes = sizes | {"routes": routes}
    world.seed(config.seed)
    model = DiT(**sizes)
    if config.bold_positions:
        model.spread_positions()
    dropping = TokenDropping(model.pos_embed.shape[1], mask_ratio, routes)
    if start is not None:
        load_weights(model, start.average, origin)  # only to check that it fits too
        load_weights(model, start.weights, origin)
        if mask_ratio and not model.decoder_blocks:
            warn(f"{origin} has no decoder, so masked training goes on without one.")
    say(
        f"{sum(p.numel() for p in model.parameters()):,} parameters, {dropping}; "
        f"{dropping.length} tokens, {model.num_classes} classes, codec {data.space.codec}."
    )
    description = describe(sizes, data.space, data.images)
    return Setup(config, data, model.to(world.device), dropping, description, start)


def _find_start(run: Run[Config]) -> tuple[Checkpoint | None, str]:
    latest, origin = run.home / "latest.pt", run.config.init_from
    if run.config.load_ckpt and latest.is_file():
        say(f"Going on from {latest}. The order of the data starts anew.")
        return read_checkpoint(latest), str(latest)
    if latest.is_file():
        warn(f"{latest} is not used. To go on from it, start with --load-ckpt.")
    if origin is None:
        return None, ""
    say(f"Starting from {origin}, with its sizes.")
    saved = read_model(origin, Config.PACKAGE)
    if saved is None:
        return replace(read_checkpoint(latest_in(origin)), updates=0, optimizer_state={}), origin
    return Checkpoint(saved.tensors, saved.tensors, {}, 0, {}, saved.description), origin


def _adopt(config: Config, start: Checkpoint, origin: str) -> Config:
    """The settings, with the sizes of the earlier model and the meaning of its latents."""
    if start.description is None:
        sizes: dict[str, Any] = start.sizes | _heads(start.sizes, config.model, origin)
        if config.sigma_data == Config.sigma_data:  # the demo's, which no original was trained with
            config = replace(config, sigma_data=Space.sigma_data)
    else:
        sizes, space = start.description["sizes"], start.description["space"]
        # Left unset, the default codec is assumed again and need not be at hand.
        is_assumed = space["codec"] == SD_VAE and start.description["images"] is None
        config = replace(
            config,
            codec=config.codec or (None if is_assumed else space["codec"]),
            latent_scale=config.latent_scale or space["latent_scale"],
            sigma_data=space["sigma_data"],
        )
    shape = {field.name: sizes[field.name] for field in fields(ModelConfig) if field.name in sizes}
    geometry = {key: sizes[key] for key in _GEOMETRY}
    return replace(config, model=replace(config.model, **shape), **geometry)


def _heads(sizes: dict[str, Any], asked: ModelConfig, origin: str) -> dict[str, int]:
    heads = {}
    for key, usual in usual_heads(sizes).items():
        width = key.replace("num_heads", "hidden_size")
        is_described = getattr(asked, width) == sizes[width]
        heads[key] = usual if usual and not is_described else getattr(asked, key)
        if not (usual or is_described):
            warn(
                f"{origin} does not record its attention heads, so `model.{key}` ({heads[key]}) is "
                "used. Any other number than it was trained with spoils it."
            )
    return heads


def _steps_within_epochs(config: Config, data: Data) -> int:
    if config.max_epochs is None:
        return config.max_steps
    if not isinstance(data.source, IndexedSource):
        say("A stream's length is unknown, so --max-steps ends the run, not `max_epochs`.")
        return config.max_steps
    steps = max(1, config.max_epochs * len(data.source) // config.global_batch_size)
    if steps < config.max_steps:
        say(f"`max_epochs` {config.max_epochs} ends the run at step {steps}.")
    return min(steps, config.max_steps)
