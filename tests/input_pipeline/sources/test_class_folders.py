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
    assert [classes.pictures.name(index) for index in range(3)] == pictures


def test_errors(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_classes(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="two or more classes; it has 1"):
        read_classes(folders(tmp_path, "cat/1.jpg"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_in_another_encoding_is_named(tmp_path):
    with pytest.raises(InputError, match="not UTF-8: 'dog/caf"):
        read_classes(folders(tmp_path, "cat/1.jpg", os.fsdecode(b"dog/caf\xe9.jpg")))


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("001.Black_Tern 002.Crow", ["Black Tern", "Crow"]),
        ("0_cat 1_dog 2_747_jet", ["cat", "dog", "747 jet"]),
        ("03-cat 17-dog", ["cat", "dog"]),
        ("n02085620-Chihuahua n02085782-Japanese_spaniel", ["Chihuahua", "Japanese spaniel"]),
        ("10_euros 5_dollars", ["10 euros", "5 dollars"]),
        ("1_star 2_stars", ["1 star", "2 stars"]),
        ("1.5_volt 2.5_inch", ["1.5 volt", "2.5 inch"]),
        ("007_film dog", ["007 film", "dog"]),
        ("0 1", ["0", "1"]),
        ("car test_tube train", ["car", "test tube", "train"]),
    ],
)
def test_numbering_is_dropped_and_numbers_are_kept(tmp_path, given, names):
    classes = read_classes(folders(tmp_path, *(f"{folder}/a.jpg" for folder in given.split())))
    assert classes.names == names


def test_repeated_names_get_a_warning(tmp_path, caplog):
    assert read_classes(folders(tmp_path, "1.Crane/a.jpg", "2.crane/a.jpg")).keys == ["1.Crane", "2.crane"]
    assert "same name, which prompts cannot tell apart: crane" in caplog.text


@pytest.mark.parametrize(
    ("train", "tested"), [("train", "val"), ("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_a_root_of_splits_gives_the_classes_of_one(tmp_path, train, tested):
    root = folders(tmp_path, f"{train}/cat/0.jpg", f"{train}/train/1.jpg", f"{tested}/cat/2.jpg", f"{tested}/dog/3.jpg")
    classes = read_classes(root)
    assert classes.names == ["cat", "dog"] and classes.pictures.open(1) == f"{root}/{tested}/dog/3.jpg"
    assert read_classes(f"{root}@train").names == read_classes(root, split="train").names == ["cat", "train"]


def test_splits_never_become_classes(tmp_path):
    with pytest.raises(InputError, match="splits train, val"):
        read_classes(folders(tmp_path / "a", "train/cat/0.jpg", "train/dog/1.jpg", "val/2.jpg"))
    with pytest.raises(InputError, match="splits test, train"):
        read_classes(folders(tmp_path / "b", "x_train/cat/0.jpg", "x_test/cat/1.jpg", "x_pred/2.jpg"))
    with pytest.raises(InputError, match="no one folder"):
        read_classes(folders(tmp_path / "c", "cat/0.jpg", "dog/1.jpg") + "@val")
