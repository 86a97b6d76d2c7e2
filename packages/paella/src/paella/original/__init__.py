"""The original's flags and checkpoints."""
