"""The settings of `paella.py`, in our terms."""

from typing import Any

from gencore.settings import renamed

NAMES = {
    "total_steps": "max_steps",
    "batch_size": "per_device_batch_size",
    "accum_grad": "accumulation",
    "num_workers": "workers",
    "extra_ckpt": "keep_every",
    "n_nodes": "nnodes",
    "node_id": "node_rank",
    "dataset_path": "data",
    "beta2": "betas.1",
}


def in_our_terms(values: dict[str, Any]) -> dict[str, Any]:
    """Beside `NAMES`, two of its settings stand for two of ours each."""
    values = renamed(values, NAMES, unused=("model", "dataset_type"))
    if "log_period" in values:
        period = values.pop("log_period")
        values = {"save_every": period, "sample_every": period, **values}
    if "run_name" in values:
        name = values.pop("run_name")
        values = {"run_dir": f"runs/{name}", "wandb_name": name, **values}
    return values
