"""`-train --help`: the flags that most people need. tyro writes `--help-all`."""

import textwrap

from gencore.settings.common import RunConfig

_WIDTH, _FLAG_WIDTH = 100, 28
_SHARED = {
    "Data and length": {
        "--data PATH": "A folder of images, shards, a table or hf:NAME. Without it, the demo.",
        "--run-dir PATH": "The run's folder. The same command resumes the run in it.",
        "--time-budget TIME": "Train for this long, such as 10m, 8h or 2d.",
        "--max-steps N": "Or train for this many optimizer updates.",
        "--epochs N": "Or train for this many passes over the dataset.",
        "--val-data PATH": "Held-out data for the validation loss, if --data has no such split.",
        "--dry-run": "Check the data, print the size, time and disk use, and stop.",
    },
    "Recipe": {
        "--preset NAME": "Where all settings start from: {presets}.",
        "--config FILE": "A YAML file of settings, such as a run's config.yaml.",
        "--init-from MODEL": "Fine-tune a run, an export or a checkpoint of the original code.",
        "--image-size N": "The side to which images are scaled and cropped. Unset: from the data.",
        "--global-batch-size N": "Samples in each update, over all devices.",
        "--lr RATE": "The peak learning rate.",
        "--ema-decay DECAY": "The decay of the weights' exponential moving average (EMA).",
        "--seed N": "Decides the initial weights, the data order and all noise.",
    },
    "Hardware": {
        "--device KIND": "auto, cpu, cuda, mps or hpu.",
        "--nproc N": "Processes to start on this machine, one for each device.",
        "--precision TYPE": "auto, fp32, bf16 or fp16.",
        "--device-batch-size N": "Lower it if memory runs out. Gradients accumulate beyond it.",
        "--compile": "Run the model through torch.compile.",
        "--workers N": "Data loading processes for each device.",
    },
    "Output": {
        "--sample-every N": "Steps between pictures in the run's samples/ folder.",
        "--save-every N": "Steps between checkpoints.",
        "--keep-last N": "Checkpoints to keep; 0 keeps all.",
        "--log-every N": "Steps between lines of metrics.jsonl.",
        "--wandb-project NAME": "Also log to this Weights & Biases project.",
        "--print-config": "Print every setting with its value, and stop.",
        "--help-all": "Explain every flag.",
    },
}


def short_help(cls: type[RunConfig]) -> str:
    summary = " ".join((cls.__doc__ or "").partition("\n\n")[0].split())
    lines = [f"usage: {cls.PACKAGE}-train [FLAGS]", "", textwrap.fill(summary, _WIDTH)]
    if cls.EXAMPLES:
        lines += ["", "Examples:", *(f"  {cls.PACKAGE}-train {flags}" for flags in cls.EXAMPLES)]
    groups = {**_SHARED, "This model": cls.MAIN_FLAGS} if cls.MAIN_FLAGS else _SHARED
    for title, flags in groups.items():
        lines += ["", f"{title}:"]
        for flag, text in flags.items():
            text = text.replace("{presets}", ", ".join(cls.PRESETS))
            first, indent = f"  {flag} ".ljust(_FLAG_WIDTH), " " * _FLAG_WIDTH
            lines += textwrap.wrap(text, _WIDTH, initial_indent=first, subsequent_indent=indent)
    return "\n".join(lines)
