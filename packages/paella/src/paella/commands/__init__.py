"""Sampling, evaluating, exporting and preparing."""
