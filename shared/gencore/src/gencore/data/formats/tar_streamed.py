"""WebDataset shards that are read from their start: compressed, remote, or too many to index."""

import http.client
import itertools
import lzma
import re
import tarfile
import time
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from gencore.console import warn
from gencore.data.formats import records
from gencore.data.formats.addresses import (
    REMOTE,
    shard_file_name,
    shown_address,
    without_secrets_of,
)
from gencore.data.formats.file_lists import digest
from gencore.data.formats.splits import SplitChoice, split_in_name, split_word
from gencore.data.formats.tar_headers import open_tar, visible_files
from gencore.data.formats.tar_keys import key_and_field
from gencore.data.formats.transports import open_shard, retry_after
from gencore.data.source import BadSample, BrokenShard, Sample, StreamSource
from gencore.errors import UserError
from gencore.settings.data_options import DataOptions

RETRY_DELAYS = (0.25, 1.0, 4.0)
_PROBES = 64
_FAILURES = (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError)

Record = Sample | tuple[str, BadSample]


def open_remote(address: str, shards: Sequence[str], choice: SplitChoice) -> "TarStreams":
    """The fingerprint leaves out signatures and tokens, which may be renewed between starts."""
    lasting = (
        re.sub(r"\?\S*", "", address) if choice.options.reader == 1 else shown_address(address)
    )
    return TarStreams(shards, choice, digest([lasting]))


class TarStreams(StreamSource):
    kind = "streamed WebDataset shards"

    def __init__(
        self,
        shards: Sequence[str],
        choice: SplitChoice,
        fingerprint: str,
        classes: Sequence[str] = (),
        labels: Sequence[int] = (),
    ) -> None:
        """`labels` are the shards' own, should their samples have neither labels nor captions."""
        self.shards, self._choice, self.fingerprint = shards, choice, fingerprint
        self._shard_classes, self._labels = classes, labels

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
            raise UserError(
                f"Cannot read {str(failure).rstrip('.')}. Check the address, and your access to it."
            )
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
            is_bare = len(self.shards) == len(sample.members) == 1 and choice.options.reader > 1
            if (
                is_bare
                and any(map(split_word, name.split("/")[:-1]))
                and not split_in_name(self.key(0).rpartition("/")[2])
            ):
                raise UserError(
                    f"{choice.name} is a packed folder, whose splits a stream mixes. Unpack it."
                )
            records.note_packed_folder(sample, name, choice)
            if records.label_by_shard(self, self._shard_classes, choice):
                choice.inventory.note(
                    "Each shard is one class, so batches hold few classes. Uncompress the tars."
                )
            if shard == 0 and self.shards[0].startswith(REMOTE):
                spread = self.shards[:: len(self.shards) // _PROBES + 1]
                names = [len(self.shards), *map(shard_file_name, spread)]
                self.first_digest = digest([*names, name, *sample.members.values()])
        return fields | ({"label", "caption"} if self.classes else set())

    def read(self, shard: int) -> Generator[Record, None, None]:
        return self._read(shard, RETRY_DELAYS)

    def _read(self, shard: int, delays: Sequence[float]) -> Generator[Record, None, None]:
        address = self.shards[shard]
        done = failures = 0
        while True:
            before = done
            try:
                with closing(_groups(address, self._choice.options)) as groups:
                    for group in itertools.islice(groups, done, None):
                        done += 1
                        yield self._record(shard, group)
                return
            except _Cut as cut:
                failures = 0 if done > before else failures
                problem = f"{self.key(shard)}: {without_secrets_of(address, str(cut.cause))}"
                wait = retry_after(address, cut.cause)
                if failures >= len(delays) or wait is None:
                    if cut.whole_last is not None and cut.position >= done:
                        yield self._record(shard, cut.whole_last)
                    raise BrokenShard(problem) from None
                if wait or (failures == 0 and delays is RETRY_DELAYS):
                    when = f" in {wait:.0f} s, as the server asks" * bool(wait)
                    warn(f"{problem}. Trying again{when}.", every_rank=True)
            time.sleep(max(delays[failures], wait))
            failures += 1

    def _record(self, shard: int, group: dict[str, Any]) -> Record:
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


class _Cut(Exception):
    """A read that failed, with the sample at `position` if that seems to have arrived whole."""

    def __init__(self, cause: Exception, whole_last: dict[str, Any] | None, position: int) -> None:
        self.cause, self.whole_last, self.position = cause, whole_last, position


def _groups(address: str, options: DataOptions) -> Generator[dict[str, Any], None, None]:
    """One pass over a shard. A sample is given out once the next has begun, or the shard ended."""
    from webdataset.tariterators import group_by_keys  # imports torch

    failure: Exception | None = None
    unfinished = None

    def split_name(name: str) -> tuple[str | None, str]:
        key, field = key_and_field(name, options)
        return key if field else None, field

    def files() -> Generator[dict[str, Any], None, None]:
        nonlocal failure, unfinished
        try:
            with (
                open_shard(address, options.stream_timeout) as stream,
                open_tar(stream, "r|*") as tar,
            ):
                for member in visible_files(tar):
                    unfinished = split_name(member.name)[0]
                    fits = member.size <= records.MAX_MEMBER_BYTES
                    data = tar.extractfile(member).read() if fits else None  # type: ignore[union-attr]
                    unfinished = None
                    yield {"fname": member.name, "data": data, "__url__": address}
        except (*_FAILURES, http.client.HTTPException) as error:
            failure = error

    position = usual_size = 0
    last = None
    with closing(files()) as members:
        # The handler passes over a member whose name is repeated.
        groups: Iterator[dict[str, Any]] = group_by_keys(
            members, split_name, handler=lambda error: True
        )
        for group in groups:
            if failure is None:
                position, usual_size = position + 1, len(group)
                yield group
            elif group["__key__"] != unfinished and len(group) >= usual_size:
                last = group
    if failure is not None:
        raise _Cut(failure, last, position)
