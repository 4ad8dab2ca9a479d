"""TFDS by name, and CLIP_benchmark's layout."""

import io

import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, read_classes, read_pairs
from tests.input_pipeline.sources import writers

pytestmark = pytest.mark.heavy

SAMPLES = writers.samples(6)


def contents(pictures):
    return [pictures.open(index).read() for index in range(len(pictures))]


def test_tfds_by_name_with_splits_slices_and_ids(tmp_path, monkeypatch, bucket):
    writers.tfds_tfrecord(tmp_path, SAMPLES)
    monkeypatch.setenv("TFDS_DATA_DIR", bucket.put_folder(tmp_path, "tfds"))
    pairs = read_pairs("tfds:coco_captions@karpathy_train", Options(id_column="captions/id"))
    assert pairs.ids.to_pylist() == [str(10 * picture + n) for picture in range(6) for n in range(2)]
    assert pairs.in_graph and pairs.pictures.name(1).endswith("/0001.jpg")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    sliced = read_pairs("coco_captions/2014:1.*.*@restval[1:]+train[:1]", Options(format="tfds"))
    assert contents(sliced.pictures) == [SAMPLES[n][1] for n in (4, 5, 0)]
    assert contents(read_pairs("tfds:coco_captions", Options()).pictures) == [image for _, image, _ in SAMPLES]
    for source, message in [
        ("tfds:coco_captions@val", "has the splits restval, train, and no val"),
        ("tfds:coco_captions@tset", "cannot give tset"),
        ("tfds:coco_captions:2.0.0@train", "not prepared .* has coco_captions/2014:1.1.0"),
    ]:
        with pytest.raises(InputError, match=message):
            read_pairs(source, Options())


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_tfds_labels_and_lists_of_labels(tmp_path, file_format):
    names, sets = ["n_a", "n_b", "n_c", "unused"], [[2, 0], [], [1], [0, 1, 2], [], [2]]

    def features(tfds):
        label, real = tfds.features.ClassLabel(names=names), tfds.features.ClassLabel(names=names)
        return {"image": tfds.features.Image(), "label": label, "real_label": tfds.features.Sequence(real)}

    def examples(labels):
        rows = zip(SAMPLES, labels, sets, strict=True)
        return [{"image": io.BytesIO(sample[1]), "label": label, "real_label": real} for sample, label, real in rows]

    splits = {"validation": examples([0, 2, 1, 1, 0, 2]), "test": examples([-1] * 6)}
    folder = writers.prepare_tfds(tmp_path, "pets", features, splits, file_format)
    classes = read_classes("tfds:pets", data_dir=str(tmp_path))
    assert classes.names == names and classes.label.tolist() == [0, 2, 1, 1, 0, 2] and classes.label_sets is None
    assert contents(classes.pictures) == [picture for _, picture, _ in SAMPLES]
    real = read_classes(str(folder), label_key="real_label", split="validation")
    assert real.label_sets.to_pylist() == sets and real.label.tolist() == [2, -1, 1, 0, -1, 2]
    named = read_pairs(f"{folder}@val", Options(caption_column="label"))
    assert named.captions.to_pylist() == [names[label] for label in classes.label]
    with pytest.raises(InputError, match="has the label '-1'"):
        read_classes(f"{folder}@test")


def test_clip_benchmark(tmp_path, caplog):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/nshards.txt").write_text("3\n")
    (tmp_path / "classnames.txt").write_text("sea_lion\r\ncrane\r\ncrane\r\n")
    for shard, part in writers.thirds(SAMPLES):
        records = [{"__key__": key, "webp": image, "cls": int(key) % 3, "txt": f"a {key}\nb"} for key, image, _ in part]
        writers.tar(tmp_path / f"test/{shard}.tar", records)
    classes = read_classes(str(tmp_path))
    assert classes.names == ["sea_lion", "crane", "crane"] and classes.label.tolist() == [0, 1, 2] * 2
    assert "same name, which prompts cannot tell apart: crane" in caplog.text
    assert read_classes(str(tmp_path / "test")).names == classes.names
    with pytest.raises(InputError, match="classification, and has no captions"):
        read_pairs(str(tmp_path), Options())
    (tmp_path / "dataset_type.txt").write_text("retrieval\n")
    expected = [(picture, text) for key, picture, _ in SAMPLES for text in (f"a {key}", "b")]
    for source in ("", "test", "test/*.tar"):
        assert writers.pairs_of(read_pairs(f"{tmp_path}/{source}", Options())) == expected
    (tmp_path / "test/1.tar").unlink()
    with pytest.raises(InputError, match=r"1\.tar does not exist"):
        read_pairs(str(tmp_path), Options())
