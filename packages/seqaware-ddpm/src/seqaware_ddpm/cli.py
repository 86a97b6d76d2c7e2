"""The commands. Each parses its arguments before it imports torch."""

from gencore.commands import entry_point, training_entry_point
from seqaware_ddpm import flags
from seqaware_ddpm.config import Config

train = training_entry_point(Config, "seqaware_ddpm.train:train")
sample = entry_point(flags.Sample, "seqaware_ddpm.commands:sample")
evaluate = entry_point(flags.Evaluate, "seqaware_ddpm.evaluate:evaluate")
export = entry_point(flags.Export, "seqaware_ddpm.commands:export")
