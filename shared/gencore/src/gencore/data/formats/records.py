"""Finding the image, captions and label in a table's row, or in the files that share a key."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from gencore.class_names import class_key
from gencore.data.decoding import read_image
from gencore.data.formats.file_lists import IMAGE_SUFFIXES, extension, list_names
from gencore.data.formats.splits import SplitChoice
from gencore.data.source import BadSample, Sample, Source
from gencore.files import decode_text
from gencore.settings.data_options import DataOptions

MAX_MEMBER_BYTES = 256 << 20
SECOND_PICTURE = "condition"
"""The column that stands for the second picture of a tuple."""
_IMAGES = ("image", "img", *IMAGE_SUFFIXES)
_CAPTIONS = ("txt", "caption", "captions", "text", "prompt", "description", "sentences")
_LABELS = ("cls", "label", "labels", "class", "fine_label", "class_id", "category")


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without the differences that typing brings."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find_columns(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    by_plain_name = {plain(name): name for name in names}
    return [by_plain_name[name] for name in map(plain, wanted) if name in by_plain_name]


def image_column(names: Collection[str], options: DataOptions) -> str | None:
    if options.image_column:
        return next(iter(find_columns(names, [options.image_column])), None)
    dotted = sorted(name for name in names if extension(name) in IMAGE_SUFFIXES)
    return next(iter(find_columns(names, _IMAGES) + dotted), None)


def caption_columns(names: Collection[str], options: DataOptions) -> list[str]:
    if options.caption_column:
        return find_columns(names, options.caption_column.split(","))
    return (find_columns(names, _CAPTIONS) + sorted(n for n in names if n.endswith(".txt")))[:1]


def label_column(names: Collection[str], options: DataOptions) -> str | None:
    wanted = [options.label_column] if options.label_column else _LABELS
    return next(iter(find_columns(names, wanted)), None)


def read_captions(row: Mapping[str, Any], options: DataOptions) -> tuple[str, ...]:
    """No caption if no column is for one, and an empty caption if all such columns are null."""
    columns = caption_columns(row, options)
    for column in columns:
        values = row[column] if isinstance(row[column], list) else [row[column]]
        if captions := [text for text in map(_text, values) if text]:
            return tuple(captions)
    return ("",) if columns else ()


def _text(value: Any) -> str:
    if isinstance(value, dict):  # Karpathy's splits keep each sentence under "raw".
        value = value.get("raw", value.get("caption", value.get("text")))
    if value is None or value != value:  # NaN is how pandas writes a missing value.
        return ""
    text = decode_text(value) if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def whole_number(value: Any) -> int | None:
    """A label's number, however it was stored; None if it is not one."""
    if isinstance(value, bytes | str):
        text = _text(value)
        return int(float(text)) if re.fullmatch(r"-?\d{1,15}(\.0*)?", text) else None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return None


def class_names(labels: Iterable[Any], choice: SplitChoice) -> list[str]:
    """The classes of a label column that holds names; empty if it holds numbers."""
    values = {label for label in labels if isinstance(label, str | int)}
    names = choice.class_order(set(map(_text, values)) - {""})
    words = [name for name in names if whole_number(name) is None]
    note = choice.inventory.note
    if words and len(words) < len(names) / 2:
        note(f"The labels are numbers except for {list_names(words, 3)}, so all are read as names.")
    return list(dict.fromkeys(choice.one_spelling(names).values())) if words else []


def numbered(classes: Iterable[str]) -> dict[str, int]:
    """Each class's number, under its name and under the key of its other spellings."""
    numbers = {name: number for number, name in enumerate(classes)}
    return {class_key(name): number for name, number in numbers.items()} | numbers


def read_label(value: Any, numbers: Mapping[str, int]) -> int | None:
    text = _text(value)
    label = numbers.get(text, numbers.get(class_key(text))) if numbers else whole_number(value)
    return None if label is None or label < 0 else label  # -1 marks an unlabelled sample.


def sample_from_members(key: str, members: Mapping[str, bytes], options: DataOptions) -> Sample:
    """Make a sample of files by extension, as WebDataset and img2dataset store them."""
    metadata = read_json(members["json"]) if "json" in members else None
    row = {**(metadata or {}), **members}
    image, label = image_column(members, options), label_column(row, options)
    return Sample(
        key,
        load_image=partial(read_image, members[image]) if image else None,
        captions=read_captions(row, options),
        label=read_label(row[label], {}) if label else None,
        metadata=metadata,
        members=members,
        encoded=members[image] if image else None,
    )


def read_json(raw: bytes | str) -> dict[str, Any] | None:
    try:
        metadata = json.loads(decode_text(raw) if isinstance(raw, bytes) else raw)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"its .json is not valid JSON: {error}") from None
    return metadata if isinstance(metadata, dict) else None


def fields_of(sample: Sample) -> set[str]:
    """The names in `need` that a sample can answer. `latent.npy` also answers to `latent`."""
    held = {
        "image": sample.load_image is not None,
        "caption": bool(sample.captions),
        "label": sample.label is not None,
    }
    members = {*sample.members, *(name.partition(".")[0] for name in sample.members)}
    return (members - held.keys()) | {name for name, present in held.items() if present}


def survey(sample: Sample, choice: SplitChoice) -> set[str]:
    """The fields of a sample made of files. Notes which of them gave its caption and its label."""
    inventory, names = choice.inventory, {*(sample.metadata or {}), *sample.members}

    def origin(column: str | None) -> str:
        is_file = column in sample.members
        return f"the .{column} files" if is_file else f"the key {column} in the .json files"

    if not inventory.captions_from and (columns := caption_columns(names, choice.options)):
        inventory.captions_from = origin(columns[0])
    if not inventory.classes_from and (column := label_column(names, choice.options)):
        inventory.classes_from = None if sample.label is None else origin(column)
    if "json" in sample.members and sample.metadata and not (sample.captions or inventory.unread):
        inventory.unread.append(f"the keys {list_names(sample.metadata)} in the .json files")
    return fields_of(sample)


def label_by_shard(source: Source, classes: Sequence[str], choice: SplitChoice) -> bool:
    """Give `source` the classes that its shards are named after, if it has nothing but images."""
    if not classes or {"caption", "label"} & source.fields or "image" not in source.fields:
        return False
    source.classes, source.fields = classes, source.fields | {"label"}
    choice.inventory.classes_from = "the names of the tars"
    return True


def note_packed_folder(key: str, name_in_shard: str, choice: SplitChoice) -> None:
    """For a first sample that is a bare image. A packed folder passes for a shard."""
    if "/" in name_in_shard:
        choice.inventory.note(
            f"{key} seems to come from a packed folder. Read as a shard, its subfolders "
            "give no classes or splits. Unpack it to have them."
        )


def too_large(what: str) -> BadSample:
    return BadSample(f"{what} is larger than {MAX_MEMBER_BYTES >> 20} MiB")
