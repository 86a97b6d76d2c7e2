"""Splitting delimited text into records, so that a stray quote never takes in the next one."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

from gencore.errors import UserError


def rough_cells(line: str, delimiter: str) -> list[str]:
    """A split that ignores quoting, which is enough to tell a header or a file's name."""
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def csv_records(
    path: Path, lines: list[str], number: int, delimiter: str, is_file: Callable[[str], bool] | None
) -> Iterator[tuple[int, list[str]]]:
    """Each record's last line and its cells, from line `number` on.

    A line that names a file begins a record. Without `is_file`, quotes run on as in version 0.1.
    """
    is_tsv = delimiter == "\t"
    dialect = {"delimiter": delimiter, "strict": bool(is_file) or not is_tsv}

    def record(first: int) -> Iterator[str]:
        yield lines[first]
        names = rough_cells(lines[first], delimiter)
        column = next((n for n, cell in enumerate(names) if is_file and is_file(cell)), None)
        for later in range(first + 1, len(lines)):
            cells = rough_cells(lines[later], delimiter)
            if is_file and column is not None and len(cells) > 1:
                # Delimiters in the text before it may have moved the name to the right.
                candidates = cells[column:] if column else cells[:1]
                if any(map(is_file, candidates)):
                    return
            yield lines[later]

    while number < len(lines):
        cells, length = lines[number].split(delimiter), 1
        if '"' in lines[number]:
            reader = csv.reader(record(number), skipinitialspace=True, **dialect)  # type: ignore[arg-type]
            try:
                cells, length = next(reader), reader.line_num
            except csv.Error as error:
                reason = str(error).replace("unexpected end of data", "a quote is never closed")
                if not is_tsv:  # Tab-separated text is often written with no quoting at all.
                    raise unreadable(path, number + 1, reason, delimiter) from None
        number += length
        yield number, [cell.strip() for cell in cells]


def unreadable(path: Path, line: int, reason: str, delimiter: str) -> UserError:
    return UserError(
        f"{path}, line {line}, cannot be read: {reason}. Put double quotes around text that holds "
        f"{delimiter!r} or quotes, and double the quotes inside it."
    )
