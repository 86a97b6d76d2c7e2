"""Reconstructing, evaluating, exporting and preparing."""
