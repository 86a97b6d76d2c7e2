"""A run's folder: its settings, checkpoints, logs and final weights."""

from gencore.runs.log import Log
from gencore.runs.model_files import SavedModel, export_path, load_weights, read_model, write_model
from gencore.runs.run import Run
from gencore.runs.torch_files import read_torch_file, write_torch_file

__all__ = [
    "Log",
    "Run",
    "SavedModel",
    "export_path",
    "load_weights",
    "read_model",
    "read_torch_file",
    "write_model",
    "write_torch_file",
]
