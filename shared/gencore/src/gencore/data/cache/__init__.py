"""Encoding a dataset once, and reading the stored rows."""
