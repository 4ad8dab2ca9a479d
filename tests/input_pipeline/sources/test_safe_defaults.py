"""No split leaks, nothing is passed over in silence, and nothing that the user named gives way to a guess."""

import os

import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, memory, mixture, read_classes, read_pairs
from tests.input_pipeline.sources.writers import TABLES, fill, pack, pairs_of, table

SPLIT_IMAGES = {f"{split}/{n}.jpg": f"{split} {n}".encode() for split in ("train", "test") for n in range(2)}
PHOTOS = {f"photos/{name}.jpg": name.encode() for name in "abc"}
LISTING = table("csv", [{"image": f"{name}.jpg", "caption": name} for name in "abc"])


def splits_in(pairs):
    return sorted({caption.split()[0] for caption in pairs.captions.to_pylist()})


def listed(folder=""):
    return [{"image": f"{folder}{name}", "caption": text.decode()} for name, text in SPLIT_IMAGES.items()]


def shard(*names):
    return pack((f"{name}.{suffix}", name.encode()) for name in names for suffix in ("jpg", "txt"))


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize("absolute", [False, True])
def test_a_table_that_lists_two_splits_folders_gives_each_use_its_own(tmp_path, suffix, absolute):
    root = tmp_path / "dev"  # which is no split, since all the paths have it
    rows = listed(f"{root}/" if absolute else "")
    source = f"{fill(root, SPLIT_IMAGES | {f'pairs.{suffix}': table(suffix, rows)})}/pairs.{suffix}"
    assert splits_in(read_pairs(source, Options())) == splits_in(memory.read(rows, Options())) == ["train"]
    assert splits_in(mixture.read_evaluation(source, Options())) == ["test"]
    assert splits_in(read_pairs(f"{source}@test", Options())) == ["test"]
    assert len(read_pairs(f"{source}@all", Options())) == len(read_pairs(source, Options(only="image"))) == 4


def test_so_does_a_table_beside_embeddings(tmp_path):
    fill(tmp_path, {"x.csv": table("csv", listed()[::-1])})
    np.save(tmp_path / "x.npy", np.eye(4, dtype=np.float32))
    assert read_pairs(f"{tmp_path}/x.npy", Options()).pictures.identities[:, 1].tolist() == [2, 3]


def test_a_table_that_is_named_as_one_split_and_lists_two(tmp_path):
    fill(tmp_path, SPLIT_IMAGES | dict.fromkeys(["train.csv", "held_out.csv"], table("csv", listed())))
    with pytest.raises(InputError, match=r"folders test, train.*train\.csv@all"):
        read_pairs(f"{tmp_path}/train.csv", Options())
    assert len(read_pairs(f"{tmp_path}/train.csv@all", Options())) == 4
    assert len(mixture.read_evaluation(f"{tmp_path}/held_out.csv", Options())) == 4


@pytest.mark.parametrize(
    ("contents", "name"),
    [
        ({"a.jpg": b"a", "t.csv": b"image,caption,split\na.jpg,a,train\n"}, "t.csv"),
        ({"train-0.tar": shard("a"), "train-1.tar": shard("b")}, ""),
        ({"train-0.tar": shard("a")}, "*.tar"),
        ({"train/a.jpg": b"a", "train/a.txt": b"a"}, ""),
        ({"train/a.jpg": b"a", "train/metadata.csv": b"file_name,text\na.jpg,a\n"}, ""),
        ({"dataset_type.txt": b"retrieval", "train/nshards.txt": 1, "train/0.tar": shard("a")}, ""),
    ],
    ids=["column", "shards", "pattern", "folder", "metadata", "clip_benchmark"],
)
def test_a_training_split_is_scored_only_when_asked_for(tmp_path, contents, name):
    source = f"{fill(tmp_path, contents)}/{name}"
    with pytest.raises(InputError, match=r"has the split train.*@all"):
        mixture.read_evaluation(source, Options())
    for split in "all", "train":
        assert (
            mixture.read_evaluation(f"{source}@{split}", Options()).digest() == read_pairs(source, Options()).digest()
        )


def test_labels_to_fit_on_are_the_training_split(tmp_path):
    rows = b"image,label,split\na.jpg,cat,train\nb.jpg,dog,train\n"
    fill(tmp_path, {"t.csv": rows, "both.csv": rows + b"c.jpg,hen,val\nd.jpg,ox,val\n"})
    with pytest.raises(InputError, match="has the split train"):
        read_classes(f"{tmp_path}/t.csv")
    for name in "t.csv", "both.csv":
        assert read_classes(f"{tmp_path}/{name}", evaluation=False).names == ["cat", "dog"]


def test_a_dangling_link_is_unseen_and_hidden_ones_are_not(tmp_path, caplog):
    source = fill(tmp_path / "set", PHOTOS)
    assert read_pairs(source, Options(only="image")).unseen == ()
    for name in "nas", "photos/d.jpg", ".lock":
        (tmp_path / "set" / name).symlink_to(tmp_path / "unmounted")
    pairs = mixture.read_all(f"{source}::{source}/photos", Options(only="image")).take(np.arange(2))
    assert [sentence.split()[0] for sentence in pairs.unseen] == [f"{source}/nas", *[f"{source}/photos/d.jpg"] * 2]
    assert "unmounted, which cannot be reached" in caplog.text


def test_a_closed_folder_and_a_closed_text_are_unseen(tmp_path, monkeypatch):
    def refuse(function, *names):  # modes would not stop root
        def guarded(path, *arguments, **keywords):
            if str(path).endswith(names):
                raise PermissionError(13, "Permission denied")
            return function(path, *arguments, **keywords)

        return guarded

    source = fill(tmp_path, PHOTOS | {"photos/a.txt": b"a", "private/d.jpg": b"d", "lost+found/e.jpg": b"e"})
    monkeypatch.setattr(os, "scandir", refuse(os.scandir, "private", "lost+found"))
    monkeypatch.setattr(type(tmp_path), "open", refuse(type(tmp_path).open, "a.txt"))
    pairs = read_pairs(source, Options(only="image"))
    assert len(pairs) == 2 and len(pairs.unseen) == 2
    assert f"{source}/private cannot be opened" in pairs.unseen[0] and "denied): photos/a" in pairs.unseen[1]


def test_cut_shards_and_links_on_a_patterns_way_are_unseen(tmp_path):
    fill(tmp_path, {"x/0.tar": shard("a"), "x/1.tar": shard("b", "c")[:5000]})
    for name in "y", "x/2.tar":
        (tmp_path / name).symlink_to(tmp_path / "unmounted")
    first, again = (read_pairs(f"{tmp_path}/*/*.tar", Options()) for _ in range(2))
    assert [sentence.split()[0] for sentence in first.unseen] == [
        f"{tmp_path}/{x}" for x in ("x/2.tar", "y", "x/1.tar")
    ]
    assert "is cut off" in first.unseen[2] and again.unseen == first.unseen


@pytest.mark.parametrize("source", ["set/t.csv", "set/photos", "set/bare.csv"])
@pytest.mark.parametrize(
    "entry",
    ["./b.jpg", "{root}/set/photos/b.jpg", "{root}/link//b.jpg", "set/photos/b.jpg", "photos\\b.jpg", "~/link/b.jpg"],
)
def test_an_exclusion_in_any_spelling(tmp_path, monkeypatch, caplog, source, entry):
    entries = f"filepath\n{entry.format(root=tmp_path)}\nelsewhere/c.jpg\n".encode()
    fill(tmp_path / "set", PHOTOS | {"t.csv": LISTING, "bare.csv": LISTING.replace(b".jpg", b""), "out.csv": entries})
    (tmp_path / "link").symlink_to(tmp_path / "set/photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    pairs = mixture.read_all(source, Options(only="image"), "set/out.csv")
    assert [image for image, _ in pairs_of(pairs)] == [b"a", b"c"]
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith(": elsewhere/c.jpg.")


@pytest.mark.parametrize("masks", ["masks/", ""])
def test_an_empty_image_folder_is_not_replaced(tmp_path, masks):
    fill(tmp_path, {f"{masks}{name}.jpg": b"mask" for name in "abc"} | {"t.csv": LISTING})
    (tmp_path / "photos").mkdir()
    with pytest.raises(InputError, match=r"image_folder=photos lacks the images of .*a\.jpg"):
        read_pairs(f"{tmp_path}/t.csv", Options(image_folder="photos"))


def test_an_image_folder_of_another_table_allows_no_search(tmp_path):
    fill(tmp_path, {"other/z.jpg": b"z", "t.csv": LISTING, "photos/t.csv": LISTING} | PHOTOS)
    options = Options(image_folder=f"{tmp_path}/other")
    assert pairs_of(read_pairs(f"{tmp_path}/photos/t.csv", options)) == [(x.encode(), x) for x in "abc"]
    with pytest.raises(InputError, match="lacks the images"):
        read_pairs(f"{tmp_path}/t.csv", options)


def test_an_archive_is_not_read_in_place_of_the_photos_beside_it(tmp_path):
    source = fill(tmp_path / "set", PHOTOS | {"backup.tar": shard("old")})
    with pytest.raises(InputError, match=r"photos/a\.jpg.*backup\.tar.*format=folder"):
        read_pairs(source, Options(only="image"))
    assert len(read_pairs(source, Options(only="image", format="folder"))) == 3
    assert len(read_pairs(fill(tmp_path / "shards", {"0.tar": shard("a"), "preview.png": b"p"}), Options())) == 1


def test_nor_is_an_old_index_of_them(tmp_path):
    source = fill(tmp_path, PHOTOS | {"index.parquet": table("parquet", [{"filepath": "photos/a.jpg"}])})
    assert len(read_pairs(source, Options(only="image"))) == 3
