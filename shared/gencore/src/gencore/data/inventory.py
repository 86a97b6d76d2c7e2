"""The account of a source: where its captions and classes came from, and what was left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gencore.data.formats.file_lists import Stamp, extension, is_image, list_names, stamp, walk

UNREADABLE_PICTURES = {"jxl", "jp2", "j2k", "exr", "hdr", "tga", "pcx", "dds"}
UNREADABLE_PICTURES |= {"psd", "xcf", "kra", "svg", "eps", "pdf", "ico", "dcm", "nii", "fits"}
UNREADABLE_PICTURES |= {"raw", "dng", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2", "pef"}
TABLES = {"csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow", "xls", "xlsx", "ods"}
TABLES |= {"txt", "caption", "cap", "tags", "cls", "xml", "mat", "yaml", "yml", "pkl", "db"}
_CLUTTER = re.compile(
    r"(readme|licen[cs]e|copying|citation|(md5|sha\d+)sums?)(\..*)?|.*\.(md|md5|sha\d+)"
    r"|\d+_stats\.json|dataset_infos?\.json|latents\.json",
    re.IGNORECASE,
)


def is_clutter(path: str) -> bool:
    return not is_image(path) and bool(_CLUTTER.fullmatch(path.rpartition("/")[2]))


@dataclass
class Inventory:
    """A reader fills it in. Each file is read, skipped by name, known clutter, or in a note."""

    splits: list[str] = field(default_factory=list)
    """All that the data has."""
    captions_from: str | None = None
    classes_from: str | None = None
    class_count: int = 0
    """For classes that have numbers but no names; 0 if they were not counted."""
    notes: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """Phrases that name unread files which might hold captions or labels."""
    lost_shards: list[str] = field(default_factory=list)
    """Local shards that are missing or damaged, each with what is wrong."""
    lost_pictures: dict[str, int] = field(default_factory=dict)
    """How many files of each ending are pictures that cannot be opened."""
    watched: dict[str, tuple[Stamp, bool]] = field(default_factory=dict)
    """The files and folders on which the listing depends, as they were before they were read."""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_files(self, what: str, names: Collection[str], advice: str = "") -> None:
        if names:
            self.note(f"{what} ({len(names):,}): {list_names(names, 4)}. {advice}".strip())

    def note_unread(self, names: Iterable[str]) -> None:
        """Name the files that no sample uses, grouped by their ending."""
        groups = defaultdict(list)
        for name in names:
            if not is_clutter(name):
                groups["image" if is_image(name) else extension(Path(name).suffix)].append(name)
        for ending, group in sorted(groups.items()):
            if ending == "image":
                self.note_files("Images that are not part of the data", group)
            elif ending in UNREADABLE_PICTURES:
                self.note_files(f".{ending} pictures cannot be opened", group, "Convert them.")
            elif ending in TABLES:
                self.note_files(f"Tables or label files (.{ending}) that were not read", group)
                self.unread.append(list_names(group, 4))
            else:
                kind = f".{ending}" if ending else "no ending"
                self.note_files(f"Other files ({kind}) that were not read", group)

    def count_lost(self, unread: Iterable[str], images: Iterable[str]) -> None:
        """A camera's raw file beside its JPEG is no loss, and nor is a document."""
        lost = [name for name in unread if extension(name) in UNREADABLE_PICTURES - {"pdf", "ico"}]
        stems = {Path(name).stem for name in images} if lost else ()
        self.lost_pictures = dict(Counter(extension(n) for n in lost if Path(n).stem not in stems))

    def lose_shards(self, names: Collection[str], why: str) -> None:
        self.note_files(f"Shards that are {why}", names)
        self.lost_shards += [f"{list_names(names, 4)} ({why})"] * bool(names)

    def note_others(self, root: Path, used: Collection[str]) -> None:
        """Name all files under `root` but the `used` ones, which are relative paths."""
        self.note_unread(name for name in walk(root) if name not in used)

    def way_to_unread(self) -> str:
        """A sentence for a refusal for lack of captions or labels; empty if all was read."""
        if not self.unread:
            return ""
        return (
            f" What was not read might hold them: {'; '.join(self.unread)}. "
            "Name a table with --source.table."
        )

    def watch(self, path: Path | str, whole: bool = True) -> Stamp:
        """The listing depends on all that `path` holds, or if not `whole` only on its size."""
        return self.watched.setdefault(str(path), (stamp(path), whole))[0]
