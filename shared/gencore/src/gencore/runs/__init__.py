"""A run's folder: its settings, checkpoints, logs and final weights."""

from typing import TYPE_CHECKING

from gencore.lazy import export_lazily

if TYPE_CHECKING:
    from gencore.runs.exports import export_model, export_path, write_card
    from gencore.runs.held_out import check_held_out, evaluation_data
    from gencore.runs.log import Log
    from gencore.runs.model_files import SavedModel, load_weights, read_model, write_model
    from gencore.runs.run import Run
    from gencore.runs.torch_files import read_torch_file, write_torch_file

__all__ = [
    "Log",
    "Run",
    "SavedModel",
    "check_held_out",
    "evaluation_data",
    "export_model",
    "export_path",
    "load_weights",
    "read_model",
    "read_torch_file",
    "write_card",
    "write_model",
    "write_torch_file",
]

export_lazily(
    __name__,
    {
        "exports": ["export_model", "export_path", "write_card"],
        "held_out": ["check_held_out", "evaluation_data"],
        "log": ["Log"],
        "model_files": ["SavedModel", "load_weights", "read_model", "write_model"],
        "run": ["Run"],
        "torch_files": ["read_torch_file", "write_torch_file"],
    },
)
