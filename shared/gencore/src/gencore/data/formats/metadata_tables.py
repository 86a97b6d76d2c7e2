"""Reading metadata.csv and metadata.jsonl as programs, spreadsheets and people save them."""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gencore.data.formats.file_lists import extension, list_names
from gencore.data.formats.records import caption_columns, find_columns, plain
from gencore.errors import UserError
from gencore.files import decode_text
from gencore.settings.data_options import DataOptions

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "file_path", "path")
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")

Row = dict[str, Any]


def comparable(path: str) -> str:
    """A relative path in one spelling, whether it was written on Windows, a Mac or Linux."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def read_rows(path: Path, options: DataOptions) -> Iterator[tuple[str, Row]]:
    """Each row, with the file that it describes."""
    text = decode_text(path.read_bytes())
    wanted = [options.image_column] if options.image_column else _FILE_COLUMNS
    if extension(path.name) == "jsonl":
        rows = _json_rows(path, text)
    else:
        rows = _csv_rows(path, text, list(wanted), options)
    for line, row in rows:
        name = next((row[column] for column in find_columns(row, wanted)), None)
        if not isinstance(name, str) or not name.strip():
            raise UserError(
                f"{path}, line {line}, names no image under {wanted[0]!r} "
                f"(it has: {list_names(row)}). Give each row a file name, or name the column with "
                "--source.image-column."
            )
        yield name.strip(), row


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Row]]:
    # Not splitlines(), which also breaks at separators that JSON allows inside strings.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(
                f"{path}, line {number}, is not valid JSON ({reason}). Put one object on each line."
            ) from None
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number}, is not an object. Put one on each line.")
        yield number, row


def _find_header(path: Path, lines: list[str], wanted: list[str]) -> tuple[int, str]:
    """The header's line and its delimiter. Titles or Excel's `sep=;` may stand above it."""
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
            if find_columns(cells, wanted):
                return number, delimiter
    raise UserError(
        f"{path} has no column {wanted[0]!r}; it starts with {''.join(lines[:1]).strip()[:80]!r}. "
        "Add a header row such as file_name,caption or name the column with --source.image-column."
    )


def _csv_rows(
    path: Path, text: str, wanted: list[str], options: DataOptions
) -> Iterator[tuple[int, Row]]:
    lines = list(io.StringIO(text, newline=""))
    start, delimiter = _find_header(path, lines, wanted)
    # Tab-separated text is often written with no quoting at all.
    strict = delimiter != "\t"
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        header = [name.strip() for name in next(reader)]
        names = [plain(name) for name in header if name]
        if len(set(names)) < len(names):
            raise UserError(f"{path} has two columns of the same name. Rename or remove one.")
        as_text = {*caption_columns(header, options), *find_columns(header, wanted)}
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise csv.Error("it has more cells than the header")
            cells += [""] * (len(header) - len(cells))
            yield (
                start + reader.line_num,
                {
                    name: cell if name in as_text else _typed(cell, delimiter)
                    for name, cell in zip(header, cells, strict=False)
                    if name
                },
            )
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start + reader.line_num}, cannot be read: {error}. Put double quotes "
            f"around text that holds {delimiter!r} or quotes, and double the quotes inside it."
        ) from None


def _typed(cell: str, delimiter: str) -> str | int | float | None:
    number = cell if delimiter == "," else cell.replace(",", ".")
    if match := _NUMBER.fullmatch(number):
        return float(number) if match[2] or match[3] else int(number)
    return cell or None
