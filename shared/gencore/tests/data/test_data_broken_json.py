import tarfile

import pytest
from PIL import Image

from gencore import UserError
from gencore.data import open_source


@pytest.mark.parametrize("kind", ["folder", "tar", "tar.gz"])
def test_captions_lost_to_broken_json_name_that_cause(tmp_path, kind):
    (folder := tmp_path / "folder").mkdir()
    Image.new("RGB", (4, 4)).save(folder / "a.png")
    (folder / "a.json").write_text('{"caption": "a cat",}')
    data = folder
    if kind != "folder":
        data = tmp_path / f"shard.{kind}"
        with tarfile.open(data, "w:gz" if kind == "tar.gz" else "w") as tar:
            for file in sorted(folder.iterdir()):
                tar.add(file, file.name)
    with pytest.raises(UserError, match="JSON"):
        open_source(str(data), need=("image", "caption"))
