"""Pairs of image and text embeddings, and the frozen encoders that make them."""
