"""Reading a table of images as programs, spreadsheets and people save it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gencore.data.formats.arrow_tables import reading
from gencore.data.formats.file_lists import extension, is_image, list_names
from gencore.data.formats.records import caption_columns, find_columns, plain, read_captions
from gencore.data.formats.splits import SplitChoice
from gencore.errors import UserError
from gencore.files import decode_text
from gencore.settings.data_options import DataOptions

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")
TABLE_SUFFIXES = ("csv", "tsv", "txt", "jsonl", "ndjson", "json", "parquet")
_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "file_path", "path")
_ID_COLUMN = re.compile(r"id$|name|im|key", re.IGNORECASE)  # may hold names without an ending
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
        named_column = choice.options.image_column
        self._wanted = [named_column] if named_column else [*_FILE_COLUMNS]
        parsers = {"parquet": self._parquet, "json": self._json}
        parsers |= dict.fromkeys(["jsonl", "ndjson"], self._json_lines)
        named = self._with_files(parsers.get(extension(path.name), self._csv)(raw))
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
        by_stem = [k for k in cells if _ID_COLUMN.search(k) and self.names_image(cells[k])]
        return sorted(by_name, key=lambda name: not self.names_image(cells[name])) + by_stem

    def _parsed(self, text: str, where: str, advice: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{self.path}{where} is not valid JSON ({reason}). {advice}") from None

    def _parquet(self, raw: bytes) -> _Numbered:
        with reading(self.path) as arrow:
            batches = arrow.parquet.ParquetFile(arrow.BufferReader(raw)).iter_batches(4096)
            as_json = (json.loads(json.dumps(batch.to_pylist(), default=str)) for batch in batches)
            yield from enumerate(itertools.chain.from_iterable(as_json), 1)

    def _json_lines(self, raw: bytes) -> _Numbered:
        advice = "Put one object on each line."
        for number, line in enumerate(_lines(raw), 1):
            if line.strip():
                row = self._parsed(line.strip(), f", line {number},", advice)
                if not isinstance(row, dict):
                    raise UserError(f"{self.path}, line {number}, is not an object. {advice}")
                yield number, row

    def _json(self, raw: bytes) -> _Numbered:
        """A list of objects, or the dataset.json of NVIDIA's dataset_tool.py."""
        content = self._parsed(decode_text(raw), "", "Mend it, or move it away.")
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
        tries = list(itertools.product(range(min(len(lines), 20)), ",;\t|"))
        for number, delimiter in tries:
            if find_columns(_rough_cells(lines[number], delimiter), self._wanted):
                return number, delimiter
        for number, delimiter in tries:  # Else it is the line above the first that names an image.
            header, *below = (_rough_cells(line, delimiter) for line in lines[number : number + 5])
            row = dict(zip(header, next(filter(any, below), []), strict=False))
            is_header = sum(map(bool, header)) > 1 and not any(map(is_image, header))
            if is_header and (columns := self._file_columns(row)):
                self._wanted = columns[:1]
                return number, delimiter
        raise UserError(
            f"{self.path} has no column {self._wanted[0]!r}; it starts with "
            f"{''.join(lines[:1]).strip()[:80]!r}. Add a header row such as file_name,caption or "
            "name the column with --source.image-column."
        )

    def _csv(self, raw: bytes) -> _Numbered:
        start, delimiter = self._find_header(lines := _lines(raw))
        records = self._records(lines, start, delimiter)
        header = next(records)[1]
        names = [plain(name) for name in header if name]
        if len(set(names)) < len(names):
            raise UserError(f"{self.path} has two columns of the same name. Rename or remove one.")
        as_text = {*caption_columns(header, self._options), *find_columns(header, self._wanted)}
        for line, cells in records:
            if any(cells[len(header) :]):
                raise self._unreadable(line, "it has more cells than the header", delimiter)
            if any(cells) and cells != header:
                pairs = itertools.zip_longest(header, cells[: len(header)], fillvalue="")
                yield line, {k: v if k in as_text else _typed(v, delimiter) for k, v in pairs if k}

    def _records(
        self, lines: list[str], at: int, delimiter: str
    ) -> Iterator[tuple[int, list[str]]]:
        """Each record's last line and its cells, from the line `at` on."""
        while at < len(lines):
            cells, length = lines[at].split(delimiter), 1
            if '"' in lines[at]:
                own = self._lines_of_record(lines, at, delimiter)
                reader = csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True)
                try:
                    cells, length = next(reader), reader.line_num
                except csv.Error as error:
                    why = str(error).replace("unexpected end of data", "a quote is never closed")
                    if delimiter != "\t":  # Tab-separated text is often written with no quoting.
                        raise self._unreadable(at + 1, why, delimiter) from None
            at += length
            yield at, [cell.strip() for cell in cells]

    def _lines_of_record(self, lines: list[str], first: int, delimiter: str) -> Iterator[str]:
        """A line that names a file begins a record, so a stray quote never takes in the next."""
        yield lines[first]
        names = _rough_cells(lines[first], delimiter)
        column = next((n for n, cell in enumerate(names) if self._is_file(cell)), None)
        for later in range(first + 1, len(lines)):
            cells = _rough_cells(lines[later], delimiter)
            # Delimiters in the text before it may have moved the name to the right.
            candidates = cells[column:] if column else cells[:1]
            if column is not None and len(cells) > 1 and any(map(self._is_file, candidates)):
                return
            yield lines[later]

    def _is_file(self, cell: str) -> bool:
        return is_image(cell) or (bool(cell) and self.names_image(cell))

    def _unreadable(self, line: int, reason: str, delimiter: str) -> UserError:
        return UserError(
            f"{self.path}, line {line}, cannot be read: {reason}. Put double quotes around text "
            f"that holds {delimiter!r} or quotes, and double the quotes inside it."
        )


def _lines(raw: bytes) -> list[str]:
    """Not `splitlines`, which also breaks at separators that a caption may hold."""
    return list(io.StringIO(decode_text(raw), newline=""))


def _rough_cells(line: str, delimiter: str) -> list[str]:
    """A split that ignores quoting, which is enough to tell a header or a file's name."""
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
