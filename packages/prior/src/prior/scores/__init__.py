"""Scores and previews."""
