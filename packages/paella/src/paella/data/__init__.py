"""Captioned images as tokens and text features, and the frozen parts that make them."""
