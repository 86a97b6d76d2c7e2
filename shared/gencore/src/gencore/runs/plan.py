"""plan.json: the settings that `--time-budget` chose for a run, and what its parts cost."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from gencore.errors import UserError
from gencore.files import write_text
from gencore.migrations.settings import upgraded_values
from gencore.run_folder import PLAN_NAME

FORMAT = 2


@dataclass(frozen=True)
class Plan:
    seconds: float
    step_seconds: float = 0.0
    """0 until steps have been timed."""
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key. Those that the user gave are not among them."""
    request: str = ""
    """A digest of the settings for which it was made."""
    job_steps: list[float] = field(default_factory=list)
    """What each of the trainer's jobs costs. In steps, since a busy machine slows both alike."""
    closing_steps: float = 0.0
    """Likewise the last checkpoint, the model file and the report."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / PLAN_NAME
        if not path.exists():
            return None
        try:
            plan = json.loads(path.read_bytes())
            if (stated := plan.pop("format")) > FORMAT:
                raise UserError(f"{path} has plan format {stated}. Upgrade to read it.")
            settings = plan["settings"] if stated > 1 else upgraded_values(plan["settings"])
            return cls(**plan | {"settings": settings})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(
                f"{path} is not a run's plan. Move it, or choose another --run-dir."
            ) from None

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1)
        write_text(folder / PLAN_NAME, text + "\n")

    def __str__(self) -> str:
        """Without the intervals, which do not change the model."""
        hidden = ("max_steps", "_every", "first_sample", "preview_count", "val_samples")
        listed = ", ".join(f"{k} {v}" for k, v in self.settings.items() if not k.endswith(hidden))
        steps = f"about {self.settings['max_steps']:,} steps of {self.step_seconds:.3g} s"
        return f"{steps}, with {listed}" if listed else steps
