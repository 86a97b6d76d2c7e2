"""WebDataset shards that are read from their start: compressed, remote, or too many to index."""

import http.client
import itertools
import lzma
import tarfile
import time
import urllib.error
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from webdataset.tariterators import base_plus_ext, group_by_keys

from gencore.console import warn
from gencore.data.formats import records
from gencore.data.formats.tar_headers import open_tar, too_large, visible_files, warn_if_archive
from gencore.data.formats.transports import REMOTE, open_shard
from gencore.data.source import BadSample, BrokenShard, Sample, StreamSource
from gencore.errors import UserError
from gencore.settings.data_options import DataOptions

RETRY_DELAYS = (0.25, 1.0, 4.0)
_PROBES = 64
_FAILURES = (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError)

Record = Sample | tuple[str, BadSample]


class TarStreams(StreamSource):
    kind = "streamed WebDataset shards"

    def __init__(self, shards: Sequence[str], options: DataOptions, fingerprint: str) -> None:
        self.shards, self._options, self.fingerprint = shards, options, fingerprint

    def probe(self, name: str, need: Sequence[str]) -> None:
        """Read the first samples of a few shards, to learn the fields and to fail early."""
        count, failure, seen = len(self.shards), None, 0
        for shard in dict.fromkeys([0, min(1, count - 1), count // 2, count - 1]):
            try:
                with closing(self._read(shard, RETRY_DELAYS[:1])) as stream:
                    for record in itertools.islice(stream, _PROBES):
                        seen += 1
                        if not isinstance(record, Sample):
                            self.unreadable = f"{record[0]}: {record[1]}"
                            continue
                        if seen == 1:
                            warn_if_archive(record, record.key[len(self.shards[shard]) + 1 :])
                        fields = records.fields_of(record)
                        self.fields |= fields
                        if fields.issuperset(need):
                            return
            except BrokenShard as error:
                failure = failure or error
        if not seen and failure:
            raise UserError(f"Cannot read {failure}. Check the address, and your access to it.")
        if not seen:
            raise UserError(f"The shards tried from {name} hold no samples. Check the address.")
        if self.fields.issuperset(need):
            raise UserError(
                f"In {name}, no sample has {' and '.join(need)} together. In a stream, a sample's "
                "files must be neighbours. Pack the shards with tar --sort=name, or store them "
                "as local uncompressed tars, which are paired by name."
            )

    def read(self, shard: int) -> Generator[Record, None, None]:
        return self._read(shard, RETRY_DELAYS)

    def _read(self, shard: int, delays: Sequence[float]) -> Generator[Record, None, None]:
        address = self.shards[shard]
        done = failures = 0
        while True:
            before = done
            try:
                with closing(_groups(address, self._options.stream_timeout)) as groups:
                    for group in itertools.islice(groups, done, None):
                        done += 1
                        yield self._record(address, group)
                return
            except _Cut as cut:
                failures = 0 if done > before else failures
                if failures >= len(delays) or not _may_pass(address, cut.cause):
                    if cut.whole_last is not None and cut.position >= done:
                        yield self._record(address, cut.whole_last)
                    raise BrokenShard(f"{address}: {cut.cause}") from cut.cause
                if failures == 0 and delays is RETRY_DELAYS:
                    warn(f"{address}: {cut.cause}. Trying again.", every_rank=True)
            time.sleep(delays[failures])
            failures += 1

    def _record(self, address: str, group: dict[str, Any]) -> Record:
        key = f"{address}/{group['__key__']}"
        members = {name: data for name, data in group.items() if not name.startswith("__")}
        try:
            for name, data in members.items():
                if data is None:
                    raise too_large(name)
            return records.sample_from_members(key, members, self._options)
        except BadSample as reason:
            return key, reason


class _Cut(Exception):
    """A read that failed, with the sample at `position` if that seems to have arrived whole."""

    def __init__(self, cause: Exception, whole_last: dict[str, Any] | None, position: int) -> None:
        self.cause, self.whole_last, self.position = cause, whole_last, position


def _may_pass(address: str, error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code in (408, 429)
    return address.startswith(REMOTE)


def _groups(address: str, timeout: float) -> Generator[dict[str, Any], None, None]:
    """One pass over a shard. A sample is given out once the next has begun, or the shard ended."""
    failure: Exception | None = None
    unfinished = None

    def files() -> Generator[dict[str, Any], None, None]:
        nonlocal failure, unfinished
        try:
            with open_shard(address, timeout) as stream, open_tar(stream, "r|*") as tar:
                for member in visible_files(tar):
                    unfinished = base_plus_ext(member.name)[0]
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
        groups: Iterator[dict[str, Any]] = group_by_keys(members, handler=lambda error: True)
        for group in groups:
            if failure is None:
                position, usual_size = position + 1, len(group)
                yield group
            elif group["__key__"] != unfinished and len(group) >= usual_size:
                last = group
    if failure is not None:
        raise _Cut(failure, last, position)
