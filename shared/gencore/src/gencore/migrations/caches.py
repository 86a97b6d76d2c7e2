"""The manifests of caches and prepared shards that earlier releases wrote."""

from typing import Any

FIRST_RULES_NOTE = (
    "The data is listed as version 0.1 listed it, so that what it stored keeps its samples and "
    "labels. A new run or cache may read the data differently."
)


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """The first release kept no hash or account of the data, and the second named its rules."""
    source = {"content": None, "inventory": {"notes": [FIRST_RULES_NOTE]}} | manifest["source"]
    inventory = {key: value for key, value in source["inventory"].items() if key != "reader"}
    return manifest | {"source": source | {"inventory": inventory}}


def has_first_rules(manifest: dict[str, Any]) -> bool:
    """Whether the first release's rules listed the data of this upgraded manifest."""
    notes = manifest["source"]["inventory"]["notes"]
    return any(note.startswith("The data is listed as version 0.1") for note in notes)
