"""Evaluation, and pictures during training."""
