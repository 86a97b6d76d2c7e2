"""Small datasets for the tests of sources."""

import io
import tarfile

from PIL import Image

from gencore.data.summary import all_notes


def picture(level=0, size=(8, 8), format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, (level,) * 3).save(file, format)
    return file.getvalue()


def level(sample):
    return sample.image().getpixel((0, 0))[0]


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(root)


def tar(members):
    """Each member of up to 512 bytes takes 1024."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def pairs(numbers):
    return [m for n in numbers for m in [(f"{n}.png", picture(n)), (f"{n}.txt", b"c%d" % n)]]


def samples(source):
    return [source[index] for index in range(len(source))]


def notes(source):
    return "\n".join(all_notes(source))
