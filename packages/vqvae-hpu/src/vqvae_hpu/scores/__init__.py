"""Evaluation, and validation during training."""
