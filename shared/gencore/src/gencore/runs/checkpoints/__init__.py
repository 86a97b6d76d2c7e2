"""Checkpoints and EMA snapshots: their formats, and saving them while training goes on."""
