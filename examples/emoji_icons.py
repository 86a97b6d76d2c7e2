"""Google's Noto Emoji as a folder of transparent icons, each with its name as its caption.

    sudo apt-get install ruby-tanuki-emoji
    python examples/emoji_icons.py icons

The icons are under the Apache License 2.0. The group People & Body is left out.
"""

import re
import shutil
import sys
from pathlib import Path

GEMS = Path("/usr/share/rubygems-integration/all/gems")
LEFT_OUT = ("People & Body", "Component")
LETTERS_OF_FLAGS = range(0x1F1E6, 0x1F200)


def file_name(codes: list[int]) -> str:
    if codes[0] in LETTERS_OF_FLAGS:
        return "".join(chr(ord("A") + code - LETTERS_OF_FLAGS.start) for code in codes) + ".png"
    return "emoji_u" + "_".join(f"{code:04x}" for code in codes if code != 0xFE0F) + ".png"


def copy_icons(gem: Path, out: Path) -> None:
    out.mkdir(parents=True)
    group = ""
    for line in (gem / "vendor/unicode/emoji-test.txt").read_text("utf-8").splitlines():
        group = line.removeprefix("# group: ") if line.startswith("# group: ") else group
        entry = re.fullmatch(r"([\dA-F ]+); fully-qualified +# \S+ E[\d.]+ (.+)", line)
        if entry and group not in LEFT_OUT:
            name = file_name([int(code, 16) for code in entry[1].split()])
            if (icon := gem / "app/assets/images/tanuki_emoji" / name).exists():
                shutil.copy(icon, out)
                (out / name).with_suffix(".txt").write_text(entry[2], "utf-8")


if __name__ == "__main__":
    gems = sorted(GEMS.glob("tanuki_emoji-*"))
    if len(sys.argv) != 2 or not gems:
        sys.exit(__doc__)
    copy_icons(gems[-1], Path(sys.argv[1]))
