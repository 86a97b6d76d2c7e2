"""The five commands. Each parses its arguments before it imports torch."""

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from vqvae_hpu import commands
from vqvae_hpu.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from vqvae_hpu.train import train

    train(config)


@command
def reconstruct() -> None:
    arguments = parse_flags(commands.Reconstruct, "vqvae-hpu-reconstruct")
    from vqvae_hpu.reconstruct import reconstruct

    reconstruct(arguments)


@command
def evaluate() -> None:
    arguments = parse_flags(commands.Evaluate, "vqvae-hpu-eval")
    from vqvae_hpu.evaluate import evaluate

    print_scores(lambda: evaluate(arguments))


@command
def export() -> None:
    arguments = parse_flags(commands.Export, "vqvae-hpu-export")
    from vqvae_hpu.export import export

    export(arguments)


@command
def prepare() -> None:
    arguments = parse_flags(commands.Prepare, "vqvae-hpu-prepare")
    from vqvae_hpu.prepare import prepare

    prepare(arguments)
