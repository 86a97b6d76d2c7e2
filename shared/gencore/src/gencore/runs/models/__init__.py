"""Trained models as files: ours, exports, and those of the original code."""
