"""WebDataset shards that are read from their start: compressed, remote, or too many to index."""

import http.client
import itertools
import lzma
import os
import tarfile
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gencore.console import warn
from gencore.data.formats import records
from gencore.data.formats.file_lists import digest, file_of
from gencore.data.formats.splits import SplitChoice, split_in_name, split_word
from gencore.data.formats.tar_files import key_and_field, open_tar, visible_files
from gencore.data.formats.transports import open_shard, retry_after
from gencore.data.source import BadSample, BrokenShard, Found, Sample, StreamSource
from gencore.errors import UserError
from gencore.secrets import REMOTE, shard_file_name, shown_address, without_secrets_of

RETRY_DELAYS = (0.25, 1.0, 4.0)
_PROBES = 64
_FAILURES = (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError)


class TarStreams(StreamSource):
    kind = "streamed WebDataset shards"

    def __init__(
        self,
        shards: Sequence[str],
        choice: SplitChoice,
        classes: Sequence[str] = (),
        labels: Sequence[int] = (),
        address: str = "",
    ) -> None:
        """`labels` are the shards' own, should their samples have neither labels nor captions.

        Remote shards come with the `address` that names them, whose tokens may be renewed.
        """
        self.shards, self._choice = shards, choice
        self._shard_classes, self._labels = classes, labels
        sizes = ((os.path.basename(path), os.path.getsize(path)) for path in shards)
        self.fingerprint = digest([shown_address(address)] if address else sizes)

    def key(self, shard: int) -> str:
        return shown_address(self.shards[shard])

    def files(self, indices: Iterable[int] | None = None) -> Iterable[Path]:
        return [] if self.shards[0].startswith(REMOTE) else map(Path, self.shards)

    def probe(self, need: Sequence[str]) -> None:
        """Read the first samples of a few shards, to learn the fields and to fail early."""
        name, count, failure, seen = self._choice.name, len(self.shards), None, 0
        for shard in dict.fromkeys([0, min(1, count - 1), count // 2, count - 1]):
            try:
                with closing(self._read(shard, RETRY_DELAYS[:1])) as stream:
                    for record in itertools.islice(stream, _PROBES):
                        seen += 1
                        if not isinstance(record, Sample):
                            self.unreadable = f"{record[0]}: {record[1]}"
                        elif self._learn(record, shard, is_first=seen == 1).issuperset(need):
                            return
            except BrokenShard as error:
                failure = failure or error
        if not seen and failure:
            reason = str(failure).rstrip(".")
            raise UserError(f"Cannot read {reason}. Check the address, and your access to it.")
        if not seen:
            raise UserError(f"The shards tried from {name} hold no samples. Check the address.")
        if self.fields.issuperset(need):
            raise UserError(
                f"In {name}, no sample has {' and '.join(need)} together. In a stream, a sample's "
                "files must be neighbours. Pack the shards with tar --sort=name, or store them "
                "as local uncompressed tars, which are paired by name."
            )

    def _learn(self, sample: Sample, shard: int, is_first: bool) -> set[str]:
        """Returns the fields that a trainer will find in `sample`."""
        choice, fields = self._choice, records.survey(sample, self._choice)
        self.fields |= fields
        if is_first:
            name = sample.key[len(self.key(shard)) + 1 :]
            if len(sample.members) == 1:
                self._check_packed_folder(sample, name)
            if records.label_by_shard(self, self._shard_classes, choice):
                choice.inventory.note(
                    "Each shard is one class, so batches hold few classes. Uncompress the tars."
                )
            if shard == 0 and self.shards[0].startswith(REMOTE):
                spread = self.shards[:: len(self.shards) // _PROBES + 1]
                names = [len(self.shards), *map(shard_file_name, spread)]
                self.first_digest = digest([*names, name, *sample.members.values()])
        return fields | ({"label", "caption"} if self.classes else set())

    def _check_packed_folder(self, sample: Sample, name: str) -> None:
        has_splits = any(map(split_word, name.split("/")[:-1]))
        if len(self.shards) == 1 and has_splits and not split_in_name(file_of(self.key(0))):
            raise UserError(
                f"{self._choice.name} is a packed folder, whose splits a stream mixes. Unpack it."
            )
        if sample.load_image:
            records.note_packed_folder(sample.key, name, self._choice)

    def _split_name(self, name: str) -> tuple[str | None, str]:
        key, field = key_and_field(name, self._choice.options)
        return key if field else None, field

    def read(self, shard: int) -> Generator[Found, None, None]:
        return self._read(shard, RETRY_DELAYS)

    def _read(self, shard: int, delays: Sequence[float]) -> Generator[Found, None, None]:
        address = self.shards[shard]
        done = failures = 0
        while True:
            before, reading = done, _Reading(address, self._choice.options.stream_timeout)
            with closing(reading.groups(self._split_name)) as groups:
                for group in itertools.islice(groups, done, None):
                    done += 1
                    yield self._record(shard, group)
            if reading.failure is None:
                return
            failures = 0 if done > before else failures
            problem = f"{self.key(shard)}: {without_secrets_of(address, str(reading.failure))}"
            wait = retry_after(address, reading.failure)
            if failures >= len(delays) or wait is None:
                if reading.last is not None and reading.given >= done:
                    yield self._record(shard, reading.last)
                raise BrokenShard(problem)
            if wait or (failures == 0 and delays is RETRY_DELAYS):
                when = f" in {wait:.0f} s, as the server asks" * bool(wait)
                warn(f"{problem}. Trying again{when}.", every_rank=True)
            time.sleep(max(delays[failures], wait))
            failures += 1

    def _record(self, shard: int, group: dict[str, Any]) -> Found:
        key = f"{self.key(shard)}/{group['__key__']}"
        members = {name: data for name, data in group.items() if not name.startswith("__")}
        try:
            for name, data in members.items():
                if data is None:
                    raise records.too_large(f"its member {name}")
            sample = records.sample_from_members(key, members, self._choice.options)
        except BadSample as reason:
            return key, reason
        sample.label = self._labels[shard] if self.classes else sample.label
        return sample


@dataclass
class _Reading:
    """One pass over a shard. A sample is given out once the next has begun, or the shard ended."""

    address: str
    timeout: float
    given: int = 0
    failure: Exception | None = None
    last: dict[str, Any] | None = None
    """After a failure, the sample that was held back, if it seems to have arrived whole."""
    _unfinished: str = ""

    def groups(self, split_name: Callable[[str], Any]) -> Generator[dict[str, Any], None, None]:
        from webdataset.tariterators import group_by_keys  # imports torch

        usual_size = 0
        with closing(self._files()) as files:
            # The handler passes over a member whose name is repeated.
            for group in group_by_keys(files, split_name, handler=lambda error: True):
                if self.failure is None:
                    self.given, usual_size = self.given + 1, len(group)
                    yield group
                elif group["__key__"] != split_name(self._unfinished)[0]:
                    self.last = group if len(group) >= usual_size else None

    def _files(self) -> Generator[dict[str, Any], None, None]:
        try:
            with open_shard(self.address, self.timeout) as stream, open_tar(stream, "r|*") as tar:
                for member in visible_files(tar):
                    self._unfinished, fits = member.name, member.size <= records.MAX_MEMBER_BYTES
                    data = tar.extractfile(member).read() if fits else None  # type: ignore[union-attr]
                    self._unfinished = ""
                    yield {"fname": member.name, "data": data, "__url__": self.address}
        except (*_FAILURES, http.client.HTTPException) as error:
            self.failure = error
