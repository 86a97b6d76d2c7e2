"""The ways in which a command ends early, each with its exit status."""

__all__ = ["RunError", "Stopped", "UserError"]


class UserError(Exception):
    """Bad input. The message names the cause and the way out."""

    status = 2


class RunError(Exception):
    """A failure that needs no traceback, such as a full disk or a diverged loss."""

    status = 1


class Stopped(SystemExit):
    """A signal ended the work. Training and `-prepare` have saved theirs, and can go on."""

    status = 75
    UNSAVED = "Stopped before the end. Run the command again."
    """For commands that may have nothing to go on from."""

    def __init__(self, message: str = "Stopped. Run the same command to go on.") -> None:
        super().__init__(self.status)
        self.message = message

    def __str__(self) -> str:
        return self.message
