"""The embedding folders that `clip-retrieval inference` writes."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gencore import UserError
from gencore.data import IndexedSource, Inventory, NpyColumn, Sample
from gencore.hub import require

_FOLDERS = {"image": "img_emb", "text": "text_emb"}


def is_embedding_folder(data: str) -> bool:
    return os.path.isdir(os.path.join(data, "img_emb"))


class EmbeddingFolder(IndexedSource):
    """Row r of the files with one partition number is one sample. Rows have unit length."""

    kind = "clip-retrieval embeddings"

    def __init__(self, data: str) -> None:
        self.name = data
        files = {name: _partitions(Path(data), folder, "npy") for name, folder in _FOLDERS.items()}
        numbers = sorted({*files["image"], *files["text"]})
        if not numbers:
            raise UserError(f"{data}/img_emb holds no img_emb_<n>.npy file. Check the folder.")
        lengths = [_paired_length(data, number, files) for number in numbers]
        self._columns = {name: NpyColumn([files[name][n] for n in numbers]) for name in files}
        self._starts = np.cumsum([0, *lengths])
        metadata = _partitions(Path(data), "metadata", "parquet")
        self._metadata_files = [metadata.get(number) for number in numbers]
        self.inventory = Inventory(captions_from="their embeddings in text_emb")
        used = [kind[n] for kind in (*files.values(), metadata) for n in numbers if n in kind]
        self.inventory.note_others(Path(data), {str(path.relative_to(data)) for path in used})
        self._table: tuple[int, Any] = (-1, None)
        first_rows = self.rows("image", self._starts[:-1][np.array(lengths) > 0])
        self.fingerprint = hashlib.sha256(self._starts.tobytes() + first_rows.tobytes()).hexdigest()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def rows(self, column: str, indices: np.ndarray | Sequence[int]) -> np.ndarray:
        return self._columns[column][indices]

    def __getitem__(self, index: int) -> Sample:
        metadata = self._metadata(index)
        return Sample(
            key=str((metadata or {}).get("image_path") or self.key(index)),
            captions=(str((metadata or {}).get("caption") or ""),),
            metadata=metadata,
            members={name: column[index] for name, column in self._columns.items()},
        )

    def _metadata(self, index: int) -> dict[str, Any] | None:
        partition = int(np.searchsorted(self._starts, index, side="right")) - 1
        file = self._metadata_files[partition]
        if file is None:
            return None
        if self._table[0] != partition:  # samples are read in order; training reads only `rows`
            try:
                table = require("pyarrow.parquet", "pyarrow").read_table(file)
            except (ValueError, OSError) as error:
                raise UserError(f"Cannot read {file} ({error}). Copy it again.") from None
            if len(table) != self._starts[partition + 1] - self._starts[partition]:
                raise UserError(f"{file} and its embeddings differ in length. Make them again.")
            self._table = (partition, table)
        return self._table[1].slice(index - self._starts[partition], 1).to_pylist()[0]


def _partitions(root: Path, name: str, suffix: str) -> dict[int, Path]:
    paths = (root / name).glob(f"{name}_*.{suffix}")
    matches = ((re.fullmatch(rf"{name}_(\d+)", path.stem), path) for path in paths)
    return {int(match[1]): path for match, path in matches if match}


def _paired_length(data: str, number: int, files: dict[str, dict[int, Path]]) -> int:
    for name, folder in _FOLDERS.items():
        if number not in files[name]:
            raise UserError(
                f"{data}/{folder} has no file for partition {number}. The prior needs both "
                "embeddings of every sample: run clip-retrieval with images and text enabled."
            )
    images, texts = (NpyColumn([files[name][number]]) for name in _FOLDERS)
    if len(images) != len(texts) or len(images.shape) != 1 or len(texts.shape) != 1:
        raise UserError(
            f"Partition {number} of {data} has {len(images)} image rows of shape {images.shape} "
            f"and {len(texts)} text rows of shape {texts.shape}; each sample needs one vector of "
            "each. Make that partition again."
        )
    return len(images)
