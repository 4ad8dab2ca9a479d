import json

import pytest

from input_pipeline.errors import InputError
from input_pipeline.images import decode
from input_pipeline.sources import Options, read_classes, read_pairs
from tests.input_pipeline.sources.writers import fill, pairs_of


def test_captions_beside_images(tmp_path, caplog):
    contents = {"a.JPG": b"1", "a.k.png": b"2", "a.k.txt": b"NA", "a.txt": b'\xef\xbb\xbf"one\r\nmore\r\n'}
    contents |= {"deep/a.webp": b"3", "deep/b.webp": b"4", "deep/b.txt": "é".encode("utf-16"), "._a.JPG": b""}
    source = fill(tmp_path, contents)
    (tmp_path / "deep/circle").symlink_to(tmp_path)
    assert pairs_of(read_pairs(source, Options())) == [(b"1", '"one\nmore'), (b"2", "NA")]
    assert "(no caption): deep/a.webp" in caplog.text and "not UTF-8): deep/b.webp" in caplog.text
    assert len(read_pairs(source, Options(only="image")).pictures) == 4


def test_images_alone_are_not_pairs(tmp_path):
    with pytest.raises(InputError, match=r"no image with a caption.*a\.jpg"):
        read_pairs(fill(tmp_path, {"a.jpg": b"1"}), Options())
    with pytest.raises(InputError, match=r"several tables: b\.csv, c\.csv\. Name one"):
        read_pairs(fill(tmp_path, {"b.csv": b"", "c.csv": b""}), Options())


def test_images_that_the_metadata_lacks_are_named(tmp_path, caplog):
    table = f"file_name,text\na.jpg,one\n{tmp_path}/b.jpg,two\n".encode()
    source = fill(tmp_path, {"a.jpg": b"1", "b.jpg": b"2", "c.jpg": b"3", "Metadata.CSV": table})
    assert pairs_of(read_pairs(source, Options())) == [(b"1", "one"), (b"2", "two")]
    assert caplog.messages == [f"{source}: leaving out 1 (no caption): c.jpg."]


def test_coco_annotations_find_their_image_by_id(tmp_path, caplog):
    images = [{"id": 9, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
    notes = [{"id": n, "image_id": image, "caption": f"c{n}"} for n, image in enumerate([2, "9", 5, 2])]
    fill(tmp_path, {"images/a.jpg": b"a", "images/b.jpg": b"b", "c.json": {"images": images, "annotations": notes}})
    pairs = read_pairs(str(tmp_path / "c.json"), Options(id_column="id"))
    assert pairs_of(pairs) == [(b"a", "c1"), (b"b", "c0"), (b"b", "c3")] and pairs.ids.to_pylist() == ["1", "0", "3"]
    assert "image_id 5" in caplog.text
    fill(tmp_path, {"c.json": {"images": [*images, {"id": 2, "file_name": "c.jpg"}], "annotations": notes}})
    with pytest.raises(InputError, match=r"id 2 to both b\.jpg and c\.jpg"):
        read_pairs(str(tmp_path / "c.json"), Options())


def test_karpathys_file(tmp_path):
    splits = ["train", "val", "restval", "test"]
    images = [{"filepath": "d", "filename": f"{s}.jpg", "split": s, "sentences": [{"raw": s}]} for s in splits]
    fill(tmp_path, {"dataset_coco.json": {"images": images}} | {f"d/{s}.jpg": s.encode() for s in splits})
    pairs = read_pairs(f"{tmp_path}/dataset_coco.json@karpathy_train", Options())
    assert pairs_of(pairs) == [(b"train", "train"), (b"restval", "restval")]
    assert read_pairs(f"{tmp_path}/dataset_coco.json", Options()).digest() == pairs.digest()
    with pytest.raises(InputError, match="has the splits restval, test, train, val, and no tset"):
        read_pairs(f"{tmp_path}/dataset_coco.json@tset", Options())


def test_class_folders_in_a_bucket(bucket):
    for name in ("cat/1.jpg", "dog/2.jpg", "dog/3.jpg"):
        bucket.put(f"pets/{name}", name.encode())
    classes = read_classes("gs://bucket/pets")
    assert classes.label.tolist() == [0, 1, 1] and classes.pictures.open(2).read() == b"dog/3.jpg"
    with pytest.raises(InputError, match=r"gs://bucket/pets/cat/1\.jpg: not an image"):
        decode(classes.pictures.open(0))


def test_real_coco(real_data):
    path = real_data / "coco/annotations/captions_val2017.json"
    pairs, notes = read_pairs(str(path), Options()), json.loads(path.read_text())["annotations"]
    found = zip(map(pairs.pictures.name, pairs.picture), pairs.captions.to_pylist(), strict=True)
    assert sorted(found) == sorted((f"{note['image_id']:012d}.jpg", note["caption"].strip()) for note in notes)
    assert pairs.pictures.identities.any(axis=1).sum() == 16
