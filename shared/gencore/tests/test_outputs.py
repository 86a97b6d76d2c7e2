import pytest

from gencore import UserError
from gencore.outputs import output_kind


def test_the_name_tells_what_to_write(tmp_path):
    (tmp_path / "old.png").mkdir()
    names = ["a.PNG", "a.jpg", "a", "eta0.5", "a.png/", str(tmp_path / "old.png")]
    assert list(map(output_kind, names)) == ["grid"] * 2 + ["folder"] * 4
    assert output_kind("a.npy", arrays=True) == "array"
    for name in ("a.npy", "a.gif", "a.txt"):
        with pytest.raises(UserError, match="must end in"):
            output_kind(name)
    with pytest.raises(UserError, match="at most 1024"):
        output_kind("a.png", 1025)
