"""Reading a table of images as programs, spreadsheets and people save it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gencore.data.formats.arrow_tables import parquet_rows
from gencore.data.formats.file_lists import extension, is_image, list_names
from gencore.data.formats.records import caption_columns, find_columns, plain, read_captions
from gencore.data.formats.splits import SplitChoice
from gencore.errors import UserError
from gencore.settings.data_options import DataOptions

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")
TABLE_SUFFIXES = ("csv", "tsv", "txt", "jsonl", "ndjson", "json", "parquet")
_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "file_path", "path")
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")
_FIRST_ROWS = 200

Row = dict[str, Any]
_Numbered = Iterator[tuple[int, Row]]


class Table:
    """`rows` has each row with the file that it describes, and is parsed as it is used."""

    def __init__(
        self, path: Path, raw: bytes, choice: SplitChoice, names_image: Callable[[str], bool]
    ) -> None:
        """`names_image` tells the cells that name one of the images, which marks their column."""
        self.path, self.names_image, self._options = path, names_image, choice.options
        self.file_column: str | None = None
        self.is_nvidia = False
        self._wanted = (
            [choice.options.image_column] if choice.options.image_column else [*_FILE_COLUMNS]
        )
        suffix = extension(path.name)
        if suffix == "parquet":
            numbered: _Numbered = enumerate(parquet_rows(path, raw), 1)
        else:
            parse = {"jsonl": self._json_lines, "ndjson": self._json_lines, "json": self._json}
            numbered = parse.get(suffix, self._csv)(choice.inventory.decode(path.name, raw))
        named = self._with_files(numbered)
        self.first = list(itertools.islice(named, _FIRST_ROWS))
        self.columns = list(dict.fromkeys(column for _, row in self.first for column in row))
        self.rows: Iterable[tuple[str, Row]] = itertools.chain(self.first, named)

    def _with_files(self, rows: _Numbered) -> Iterator[tuple[str, Row]]:
        for line, row in rows:
            if self.file_column not in row:
                self.file_column = next(iter(self._file_columns(row)), None)
            name = row.get(self.file_column or "")
            if not isinstance(name, str | int) or not str(name).strip():
                raise UserError(
                    f"{self.path}, line {line}, names no image under {self._wanted[0]!r} "
                    f"(it has: {list_names(row)}). Give each row a file name, or name the column "
                    "with --source.image-column."
                )
            yield str(name).strip(), row

    def _file_columns(self, row: Row) -> list[str]:
        """By their usual names, or else by their values; a file's name before a bare number."""
        if (named := find_columns(row, self._wanted)) or self._options.image_column:
            return named
        cells = {k: str(v).strip() for k, v in row.items() if isinstance(v, str | int) and v != ""}
        by_name = [name for name, cell in cells.items() if is_image(cell)]
        by_stem = [
            k
            for k, cell in cells.items()
            if re.search("id$|name|im|key", k.lower()) and self.names_image(cell)
        ]
        return sorted(by_name, key=lambda name: not self.names_image(cells[name])) + by_stem

    def _parsed(self, text: str, where: str, advice: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{self.path}{where} is not valid JSON ({reason}). {advice}") from None

    def _json_lines(self, text: str) -> _Numbered:
        # Not splitlines(), which also breaks at separators that JSON allows inside strings.
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
            if line := line.strip().lstrip("\ufeff"):
                row = self._parsed(line, f", line {number},", "Put one object on each line.")
                if not isinstance(row, dict):
                    raise UserError(
                        f"{self.path}, line {number}, is not an object. Put one on each line."
                    )
                yield number, row

    def _json(self, text: str) -> _Numbered:
        """A list of objects, or the dataset.json of NVIDIA's dataset_tool.py."""
        content = self._parsed(text, "", "Mend it, or move it away.")
        if isinstance(content, dict) and "labels" in content:
            pairs = content["labels"] or []
            if isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs):
                self.is_nvidia = self.path.name == "dataset.json"
                content = [{"file_name": name, "label": label} for name, label in pairs]
        if not isinstance(content, list) or not all(isinstance(row, dict) for row in content):
            raise UserError(f"{self.path} is not a list of objects. Give one for each image.")
        return enumerate(content, 1)

    def _find_header(self, lines: list[str]) -> tuple[int, str]:
        """The header's line and its delimiter. Titles or Excel's `sep=;` may stand above it."""
        tries = [(n, d, _cells(line, d)) for n, line in enumerate(lines[:20]) for d in ",;\t|"]
        for number, delimiter, cells in tries:
            if find_columns(cells, self._wanted):
                return number, delimiter
        for number, delimiter, cells in [] if self._options.image_column else tries:
            below = next(
                (
                    line
                    for line in lines[number + 1 : number + 5]
                    if line.strip(f"{delimiter} \r\n")
                ),
                "",
            )
            row = dict(zip(cells, _cells(below, delimiter), strict=False))
            if (
                len(cells) > 1
                and all(cells[1:])
                and not any(map(is_image, cells))
                and self._file_columns(row)
            ):
                self._wanted = self._file_columns(row)[:1]
                return number, delimiter
        raise UserError(
            f"{self.path} has no column {self._wanted[0]!r}; it starts with "
            f"{''.join(lines[:1]).strip()[:80]!r}. Add a header row such as file_name,caption or "
            "name the column with --source.image-column."
        )

    def _csv(self, text: str) -> _Numbered:
        lines = list(io.StringIO(text, newline=""))
        start, delimiter = self._find_header(lines)
        header: list[str] = []
        for line, cells in self._records(lines, start, delimiter):
            cells = [cell.strip() for cell in cells]
            if not header:
                header, names = cells, [plain(name) for name in cells if name]
                if len(set(names)) < len(names):
                    raise UserError(
                        f"{self.path} has two columns of the same name. Rename or remove one."
                    )
                as_text = {
                    *caption_columns(header, self._options),
                    *find_columns(header, self._wanted),
                }
            if not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise self._unreadable(line, "it has more cells than the header", delimiter)
            pairs = itertools.zip_longest(header, cells[: len(header)], fillvalue="")
            yield line, {k: v if k in as_text else _typed(v, delimiter) for k, v in pairs if k}

    def _records(
        self, lines: list[str], number: int, delimiter: str
    ) -> Iterator[tuple[int, list[str]]]:
        """Each record's last line and its cells. A stray quote never takes in the next record."""
        is_old, is_tsv = self._options.reader == 1, delimiter == "\t"

        def record(first: int) -> Iterator[str]:
            yield lines[first]
            places = [
                n for n, cell in enumerate(_cells(lines[first], delimiter)) if self._is_file(cell)
            ]
            for line in (lines[n] for n in range(first + 1, len(lines))):
                cells = _cells(line, delimiter)
                if (
                    not is_old
                    and len(cells) > 1
                    and places
                    and any(
                        map(self._is_file, cells[places[0] :][:1] + cells[-1:] * (places[0] > 0))
                    )
                ):
                    return
                yield line

        while number < len(lines):
            cells, length = lines[number].split(delimiter), 1
            if '"' in lines[number]:
                strict = not (is_old and is_tsv)
                reader = csv.reader(
                    record(number), delimiter=delimiter, skipinitialspace=True, strict=strict
                )
                try:
                    cells, length = next(reader), reader.line_num
                except csv.Error as error:
                    if not is_tsv:  # Tab-separated text is often written with no quoting at all.
                        reason = str(error).replace(
                            "unexpected end of data", "a quote is never closed"
                        )
                        raise self._unreadable(number + 1, reason, delimiter) from None
            number += length
            yield number, cells

    def _is_file(self, cell: str) -> bool:
        return is_image(cell) or (bool(cell) and self.names_image(cell))

    def _unreadable(self, line: int, reason: str, delimiter: str) -> UserError:
        return UserError(
            f"{self.path}, line {line}, cannot be read: {reason}. Put double quotes around text "
            f"that holds {delimiter!r} or quotes, and double the quotes inside it."
        )


def _cells(line: str, delimiter: str) -> list[str]:
    """A rough split, which is enough to tell a header or a file's name."""
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _typed(cell: str, delimiter: str) -> str | int | float | None:
    number = cell if delimiter == "," else cell.replace(",", ".")
    if match := _NUMBER.fullmatch(number):
        return float(number) if match[2] or match[3] else int(number)
    return cell or None


def merged(first: Row, second: Row, options: DataOptions) -> Row:
    """Several rows for one image give it several captions."""
    row = {**second, **first}
    captions = read_captions(first, options) + read_captions(second, options)
    for column in caption_columns(row, options)[:1]:
        row[column] = list(dict.fromkeys(captions))
    return row
