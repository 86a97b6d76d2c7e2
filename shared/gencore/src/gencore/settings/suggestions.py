"""The setting that a mistyped, misplaced or foreign name means."""

import difflib
from collections.abc import Callable, Iterable

_CLOSE = 0.8
# What other trainers call our settings. The first of ours that a command has is the one meant.
_SYNONYMS = {
    "data": "dataset dataset_name data_dir data_path train_data_dir images input",
    "run_dir": "out output output_dir outdir out_dir save_dir logdir results_dir resume",
    "out": "output output_dir outdir out_dir save_dir",
    "max_steps": "steps iterations iters max_iters max_train_steps train_steps total_steps",
    "epochs": "num_epochs num_train_epochs",
    "time_budget": "time duration max_time minutes hours",
    "global_batch_size": "batch batch_size bs train_batch_size",
    "accumulation": "gradient_accumulation_steps grad_accum",
    "image_size": "resolution res size img_size",
    "lr": "learning_rate",
    "warmup_steps": "warmup lr_warmup_steps",
    "max_grad_norm": "grad_clip clip_grad gradient_clip_val",
    "ema_decay": "ema ema_rate use_ema",
    "init_from": "pretrained pretrained_model_name_or_path checkpoint ckpt weights",
    "precision": "mixed_precision amp fp16 bf16 dtype",
    "nproc": "gpus num_gpus devices nproc_per_node num_processes",
    "workers": "num_workers dataloader_num_workers",
    "activation_checkpointing": "gradient_checkpointing",
    "save_every": "checkpointing_steps save_steps",
    "wandb_project": "wandb report_to",
    "steps": "num_inference_steps num_steps",
    "guidance": "cfg cfg_scale guidance_scale",
    "num": "n count num_samples num_images",
    "prompt": "caption text",
    "init_image": "image input_image",
}


def suggest(key: str, known: Iterable[str], spell: Callable[[str], str] = "`{}`".format) -> str:
    """A sentence that names the known key which a mistyped, misplaced or foreign one means."""
    known = list(known)
    meant = (ours for ours, theirs in _SYNONYMS.items() if key.lower() in theirs.split())
    if synonym := next((name for name in meant if name in known), None):
        return f"Did you mean {spell(synonym)}?"

    def likeness(other: str) -> float:
        pairs = (key, other), (key.rpartition(".")[2], other.rpartition(".")[2])
        whole, last = (difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)
        return max(whole, 0.95 * last, _CLOSE * other.startswith(f"{key}."))

    best = max(known, key=likeness)
    if likeness(best) >= _CLOSE:
        return f"Did you mean {spell(best)}?"
    return f"See {'--help-all' if 'run_dir' in known else '--help'} for the list."
