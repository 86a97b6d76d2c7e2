"""What is installed in this environment."""

from importlib import metadata


def distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def version(name: str) -> str | None:
    found = distribution(name)
    return found.version if found else None
