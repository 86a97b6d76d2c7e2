"""plan.json: the settings that `--time-budget` chose for a run."""

import json
from dataclasses import asdict, dataclass, replace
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
    step_seconds: float
    settings: dict[str, Any]
    """By dotted key. Those that the user gave are not among them."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / PLAN_NAME
        if not path.exists():
            return None
        try:
            plan = json.loads(path.read_bytes())
            if plan["format"] > FORMAT:
                raise UserError(f"{path} has plan format {plan['format']}. Upgrade to read it.")
            settings = plan["settings"] if plan["format"] > 1 else upgraded_values(plan["settings"])
            return cls(plan["seconds"], plan["step_seconds"], settings)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(
                f"{path} is not a run's plan. Move it, or choose another --run-dir."
            ) from None

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1)
        write_text(folder / PLAN_NAME, text + "\n")

    def rescaled(self, seconds: float) -> Self:
        """Another budget changes the run's length in proportion, and nothing else."""
        steps = max(round(self.settings["max_steps"] * seconds / self.seconds), 1)
        return replace(self, seconds=seconds, settings=self.settings | {"max_steps": steps})

    def __str__(self) -> str:
        others = {key: value for key, value in self.settings.items() if key != "max_steps"}
        listed = ", ".join(f"{key} {value}" for key, value in others.items())
        return f"{self.settings['max_steps']:,} steps of {self.step_seconds:.3g} s, with {listed}"
