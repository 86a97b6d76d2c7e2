"""Refusing work for which a time budget is too short."""

import math
from dataclasses import dataclass

from gencore.errors import UserError


@dataclass(frozen=True)
class TimeLimit:
    """A budget at one moment, as typed and in seconds."""

    text: str
    budget: float
    earlier: float
    """What jobs before this one used."""
    left: float

    def require(self, seconds: float, what: str) -> None:
        if seconds <= self.left:
            return
        least = 1.25 * (self.budget - self.left - self.earlier + seconds)  # times vary
        enough = f"{math.ceil(least / 60)}m" if least > 90 else f"{5 * math.ceil(least / 5)}s"
        lost = f" Jobs that saved nothing had used {self.earlier:.0f} s of it."
        raise UserError(
            f"--time-budget {self.text} is too short: starting leaves {max(self.left, 0):.0f} s, "
            f"and {what} would take {seconds:,.1f} s.{lost * bool(self.earlier)} "
            f"Give --time-budget {enough} or more."
        )
