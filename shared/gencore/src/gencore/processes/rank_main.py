"""What each process started by `--nproc` runs. It leaves its outcome for the launcher to report."""

import os
import pickle
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from gencore.command import collect_less_garbage, explaining_failures, stopping_at_once
from gencore.errors import RunError, Stopped, UserError


def _end_with_launcher() -> None:
    """Standard input closes when the launcher dies, even by SIGKILL."""
    os.read(0, 1)
    os._exit(1)


def main(folder: Path) -> int:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    collect_less_garbage()
    rank = os.environ["RANK"]
    outcome: tuple[str, Any]
    try:
        with stopping_at_once(), explaining_failures(), (folder / "job").open("rb") as job:
            sys.path[:] = pickle.load(job)
            work = pickle.load(job)
            outcome, status = ("result", work()), 0
    except (UserError, RunError, Stopped) as error:
        outcome, status = (type(error).__name__, str(error)), error.status
    except KeyboardInterrupt:
        outcome, status = ("Stopped", Stopped.UNSAVED), Stopped.status
    except Exception:
        outcome, status = ("crash", f"Rank {rank} failed.\n{traceback.format_exc()}"), 1
    aside = folder / f"writing-{rank}"
    aside.write_bytes(pickle.dumps(outcome))
    aside.replace(folder / f"outcome-{rank}")
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
