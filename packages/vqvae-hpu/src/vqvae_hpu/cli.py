"""The commands. Each parses its arguments before it imports torch."""

from gencore.commands import entry_point, training_entry_point
from vqvae_hpu import flags
from vqvae_hpu.config import Config

train = training_entry_point(Config, "vqvae_hpu.train:train")
reconstruct = entry_point(flags.Reconstruct, "vqvae_hpu.reconstruct:reconstruct")
evaluate = entry_point(flags.Evaluate, "vqvae_hpu.evaluate:evaluate")
export = entry_point(flags.Export, "vqvae_hpu.commands:export")
prepare = entry_point(flags.Prepare, "vqvae_hpu.commands:prepare")
