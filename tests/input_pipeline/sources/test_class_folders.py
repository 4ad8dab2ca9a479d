import os
import sys

import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import read_classes


def folders(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return str(root)


def test_classes_are_sorted_and_clutter_is_ignored(tmp_path, caplog):
    (tmp_path / "horse").mkdir()
    pictures = ["cat/1.JPG", "cat/young/2.png", "sea_lion/3.webp"]
    clutter = ["cat/._1.JPG", "cat/Thumbs.db", ".cache/4.jpg", "__MACOSX/5.jpg", "notes/a.txt", "cover.jpg"]
    classes = read_classes(folders(tmp_path, *pictures[::-1], *clutter))
    assert classes.names == ["cat", "sea lion"] and "are not classes: horse/, notes/." in caplog.text
    assert classes.label.tolist() == [0, 0, 1]
    assert [classes.images.name(index) for index in range(3)] == pictures


def test_errors(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_classes(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="two or more classes; it has 1"):
        read_classes(folders(tmp_path, "cat/1.jpg"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_in_another_encoding_is_named(tmp_path):
    with pytest.raises(InputError, match="not UTF-8: 'dog/caf"):
        read_classes(folders(tmp_path, "cat/1.jpg", os.fsdecode(b"dog/caf\xe9.jpg")))
