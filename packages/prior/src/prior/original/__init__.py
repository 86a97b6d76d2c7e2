"""The original script's names and checkpoints."""
