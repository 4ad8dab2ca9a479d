import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import read_classes
from tests import toys

WANTED = {"a.png": "sea lion", "b.png": "cat", "c.png": "sea lion"}


@pytest.fixture
def write(tmp_path):
    for seed, name in enumerate(WANTED):
        toys.picture(seed).save(tmp_path / name)

    def write(text, name="t.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return str(tmp_path / name)

    return write


def labels(classes):
    return {classes.pictures.name(image): classes.names[label] for image, label in enumerate(classes.label)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "image,label\na.png,sea_lion\nb.png,cat\nc.png,sea lion\n"),
        ("t.csv", "\ufeffPets, 2024\r\n\r\nFile Name;Class\r\na.png; sea lion\r\n;\r\nb.png;cat\r\nc.png;sea lion"),
        ("t.tsv", "label\tlabel_name\tpath\ttitle\n1\tsea lion\ta.png\tx\n0\tcat\tb.png\ty\n1\tsea lion\tc.png\tz\n"),
        ("t.tsv", "a.png\tsea lion\nb.png\tcat\nc.png\tsea lion\n"),
        ("t.jsonl", "".join(json.dumps({"image": a, "category": b}) + "\n" for a, b in WANTED.items())),
    ],
)
def test_tables_as_people_save_them(write, name, text):
    classes = read_classes(write(text, name))
    assert labels(classes) == WANTED and classes.names == ["cat", "sea lion"] and classes.label_sets is None


def test_parquet_with_paths_and_with_the_hubs_images_and_class_names(write, tmp_path):
    import datasets

    pq.write_table(pa.table({"image": list(WANTED), "label": list(WANTED.values())}), tmp_path / "paths.parquet")
    assert labels(read_classes(str(tmp_path / "paths.parquet"))) == WANTED
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["sea_lion", "cat"]))
    images = [{"bytes": (tmp_path / name).read_bytes(), "path": name} for name in WANTED]
    table = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 0]}, features)
    table.to_parquet(content := io.BytesIO())
    (tmp_path / "test-0.parquet").write_bytes(content.getvalue())
    classes = read_classes(str(tmp_path / "test-*.parquet"))
    assert [classes.names[label] for label in classes.label] == list(WANTED.values())


def test_numbers_are_in_their_own_order_and_a_row_without_a_label_is_left_out(write, caplog):
    classes = read_classes(write("image,label\na.png,10.0\nb.png,\nc.png,9.0\n"))
    assert classes.names == ["9", "10"] and labels(classes) == {"a.png": "10", "c.png": "9"}
    assert "leaving out 1 (no caption): b.png (line 3)" in caplog.text


def test_lists_and_repeated_rows_give_several_labels(write):
    classes = read_classes(write("image,labels\na.png,\"['cat', 'dog']\"\nb.png,dog\nb.png,hen\nb.png,hen\nc.png,[]\n"))
    assert classes.names == ["cat", "dog", "hen"] and classes.label_sets.to_pylist() == [[0, 1], [1, 2], []]


@pytest.mark.parametrize("other", ["CAT", "cat.", "\uff43\uff41\uff54"])
def test_labels_that_only_look_different_are_named(write, caplog, other):
    read_classes(write(f"image,label\na.png,cat\nb.png,{other}\nc.png,dog\n"))
    assert "prompts cannot tell apart: cat" in caplog.text


def test_a_split_column(write):
    table = write("image,label,split\na.png,cat,train\nb.png,dog,train\nb.png,hen,test\nc.png,dog,test\n")
    assert (read_classes(table).names, read_classes(table).split) == (["dog", "hen"], "test")
    assert read_classes(f"{table}@train").names == ["cat", "dog"]


def test_named_columns(write):
    table = write("shot,label,Breed\na.png,x,pug\nb.png,y,collie\n")
    assert read_classes(table, label_column="breed", image_column="shot").names == ["collie", "pug"]
    table = write("image,label\na.png,x\nb.png,y\n")
    assert read_classes(table, image_column="that of data.train").names == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("image,breed\na.png,pug\n", None, "no label column. Its columns are: image, breed.*label_column=breed"),
        ("image;label\na.png;pug\n", "kind", "no column 'kind'. Its columns are: image, label"),
        ("image,class,category\na.png,x,y\n", None, "several label columns"),
        ("shot,label\na.png,x\n", None, "no image column"),
        ("a.png,3\nb.png,4\n", None, "no header.*filepath and label"),
        ("image,label\na.png,x\nb.png,x\n", None, "two or more classes; it has 1"),
        ("", None, "is empty"),
    ],
)
def test_errors(write, text, column, message):
    with pytest.raises(InputError, match=message):
        read_classes(write(text), label_column=column)


def test_files_that_are_not_what_they_seem(write):
    with pytest.raises(InputError, match="not UTF-8"):
        read_classes(write("image,label\na.png,x\n", encoding="utf-16"))
    with pytest.raises(InputError, match="damaged or not Parquet"):
        read_classes(write("image,label\na.png,x\n", "t.parquet"))


def test_a_table_scores_as_the_same_class_folders_do(toy, tmp_path):
    import lit_jax

    rows = [f"{path},{path.parent.name}\n" for path in sorted(toy.folder.glob("classes/*/*.png"))]
    (tmp_path / "test.csv").write_text("image,colour\n" + "".join(rows))
    (tmp_path / "fit.csv").write_text("image,colour\n" + "".join(rows[::2]))
    model, probes = lit_jax.load(toy.model), {"probe_train": tmp_path / "fit.csv", "few_shot": [1]}
    found = [
        lit_jax.evaluate(model, classes=classes, label_column="colour", **probes).scores
        for classes in (tmp_path / "test.csv", toy.folder / "classes")
    ]
    assert found[0] == found[1] and {"zero_shot_top1", "few_shot_1"} <= found[0].keys()


def test_several_labels_score_as_in_scikit_learn(toy, tmp_path):
    from sklearn.metrics import average_precision_score

    import lit_jax

    paths, names = sorted(map(str, toy.folder.glob("classes/*/*.png"))), ["blue", "green", "red"]
    right = np.random.default_rng(0).random((len(paths), 3)) < 0.5
    right[~right.any(axis=1), 0] = True
    rows = [f"{path},{a:d},{b:d},{c:d}\n" for path, (a, b, c) in zip(paths, right.tolist(), strict=True)]
    (tmp_path / "t.csv").write_text("image,blue,green,red\n" + "".join(rows))
    model = lit_jax.load(toy.model)
    scores = lit_jax.evaluate(model, classes=tmp_path / "t.csv", templates="{}", include_trained=True).scores
    cosines = model.encode_images(paths) @ model.encode_texts(names).T
    assert scores["zero_shot_map"] == pytest.approx(average_precision_score(right, cosines))
    assert scores["zero_shot_top1"] == pytest.approx(right[np.arange(len(paths)), cosines.argmax(1)].mean())


def test_evaluate_takes_pairs_in_memory(toy, tmp_path):
    import lit_jax

    paths = sorted(map(str, toy.folder.glob("classes/*/*.png")))
    pairs = {"image": paths, "text": [Path(path).parent.name for path in paths]}
    pq.write_table(pa.table(pairs), tmp_path / "t.parquet")
    model = lit_jax.load(toy.model)
    found = [lit_jax.evaluate(model, pairs=each, include_trained=True) for each in (pairs, tmp_path / "t.parquet")]
    assert found[0].scores == found[1].scores and "text_to_image_r1" in found[0].scores
