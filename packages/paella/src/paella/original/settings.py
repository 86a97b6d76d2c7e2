"""The settings of `paella.py`, in our terms."""

from typing import Any

ALIASES = {
    "total_steps": "max_steps",
    "batch_size": "per_device_batch_size",
    "accum_grad": "accumulation",
    "num_workers": "workers",
    "extra_ckpt": "keep_every",
    "n_nodes": "nnodes",
    "node_id": "node_rank",
    "dataset_path": "data",
}
IGNORED = ("model", "dataset_type")
LAYERED = ("log_period", "run_name")


def with_our_keys(values: dict[str, Any]) -> dict[str, Any]:
    """These two each stand for two of ours."""
    if "log_period" in values:
        period = values.pop("log_period")
        values = {"save_every": period, "sample_every": period, **values}
    if "run_name" in values:
        name = values.pop("run_name")
        values = {"run_dir": f"runs/{name}", "wandb_name": name, **values}
    return values
