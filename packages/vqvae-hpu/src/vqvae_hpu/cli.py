"""The five commands. Each parses its arguments before it imports torch."""

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from vqvae_hpu.commands import arguments
from vqvae_hpu.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from vqvae_hpu.train import train

    train(config)


@command
def reconstruct() -> None:
    args = parse_flags(arguments.Reconstruct, "vqvae-hpu-reconstruct")
    from vqvae_hpu.commands.reconstruct import reconstruct

    reconstruct(args)


@command
def evaluate() -> None:
    args = parse_flags(arguments.Evaluate, "vqvae-hpu-eval")
    from vqvae_hpu.commands.evaluate import evaluate

    print_scores(lambda: evaluate(args))


@command
def export() -> None:
    args = parse_flags(arguments.Export, "vqvae-hpu-export")
    from vqvae_hpu.commands.export import export

    export(args)


@command
def prepare() -> None:
    args = parse_flags(arguments.Prepare, "vqvae-hpu-prepare")
    from vqvae_hpu.commands.prepare import prepare

    prepare(args)
