"""Which files of a tar form a sample."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from gencore.data.formats.file_lists import is_image
from gencore.settings.data_options import DataOptions

_FIELD_WORD = re.compile(r"[a-z][a-z_-]*\d{0,3}", re.IGNORECASE)  # latent in 0.latent.npy


def key_and_field(name: str, options: DataOptions) -> tuple[str, str]:
    """WebDataset cuts at the first dot. Here, numbers and phrases between dots stay in the key.

    So 0.latent.npy is the field latent.npy of 0, but "at 10.15.07.png" is a png of its own.
    """
    folder, slash, file = name.rpartition("/")
    stem, _, field = file.partition(".")
    if "." in field and options.reader > 1 and field != options.image_column:
        parts = field.split(".")
        words = 1
        while words < len(parts) and _FIELD_WORD.fullmatch(parts[-words - 1]):
            words += 1
        stem, field = ".".join([stem, *parts[:-words]]), ".".join(parts[-words:])
    return folder + slash + stem, field.lower()


def keys_and_fields(names: Sequence[str], options: DataOptions) -> list[tuple[str, str]]:
    """The same for all of a shard's names, which settle the cases that one name leaves open."""
    pairs = [key_and_field(name, options) for name in names]
    if options.reader == 1 or all(name.count(".") < 2 for name in names):
        return pairs
    fields = defaultdict(list)
    for key, field in pairs:
        fields[key].append(field)
    uses = Counter(field.rpartition(".")[0] for _, field in set(pairs) if is_image(field))
    undotted = {key for key, field in pairs if "." not in field}
    imageless = {key for key in fields if not any(is_image(f".{field}") for field in fields[key])}

    def settled(name: str, key: str, field: str) -> tuple[str, str]:
        shortest = re.sub(r"\.[^/]*$", "", name)
        if key != shortest and shortest in imageless:  # 7.0.jpg and 7.1.jpg share 7.txt
            return shortest, name[len(shortest) + 1 :].lower()
        middle, _, ending = field.rpartition(".")
        # Nothing else has a .smith.jpg, and there is no john.jpg, so john.smith is a name.
        if uses[middle] == 1 and key not in undotted:
            return name[: -len(ending) - 1], ending
        return key, field

    return [settled(name, *pair) for name, pair in zip(names, pairs, strict=True)]
