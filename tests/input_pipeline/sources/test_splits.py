"""However a source shows its splits, training gets one and evaluation another."""

import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, memory, mixture, read_pairs
from tests.input_pipeline.sources.writers import TABLES, fill, pack, pairs_of, table


def rows(*splits, path="{split}/{n}.jpg"):
    """Two images a split. An image's bytes are its caption."""
    return [
        {"file_name": path.format(split=split, n=n, i=2 * place + n), "text": f"{split} {n}", "split": split}
        for place, split in enumerate(splits)
        for n in range(2)
    ]


def images(rows):
    return {row["file_name"]: row["text"].encode() for row in rows}


def sidecars(rows):
    return images(rows) | {name.replace(".jpg", ".txt"): text for name, text in images(rows).items()}


def plain(rows):
    return [{"file_name": row["file_name"], "text": row["text"]} for row in rows]


def embedded(rows):
    return [row | {"file_name": None, "image": row["text"].encode()} for row in rows]


def found(pairs):
    content = pairs_of(pairs)
    assert all(image.decode() == caption for image, caption in content) and len(pairs.pictures) == len(pairs)
    return sorted({caption.split()[0] for _, caption in content})


def column(suffix, path="{i}.jpg"):
    return lambda s: (images(r := rows(*s, path=path)) | {f"a.{suffix}": table(suffix, r)}, f"a.{suffix}")


def column_and_folders(splits):
    """The same names in each split's folder."""
    return images(rows(*splits)) | {"a.csv": table("csv", rows(*splits, path="{n}.jpg"))}, "a.csv"


def metadata(suffix, source=""):
    return lambda s: (images(r := rows(*s)) | {f"metadata.{suffix}": table(suffix, plain(r))}, source)


def metadata_in_each(splits):
    tables = {f"{split}/metadata.csv": table("csv", plain(rows(split, path="{n}.jpg"))) for split in splits}
    return images(rows(*splits)) | tables, ""


def table_for_each(splits):
    tables = {f"{split}_captions.csv": table("csv", plain(rows(split, path="{n}.jpg"))) for split in splits}
    return images(rows(*splits, path="{split}_images/{n}.jpg")) | tables, ""


def shard_for_each(source):
    name = "data/{}-00000-of-00001.parquet".format
    return lambda splits: ({name(s): table("parquet", embedded(plain(rows(s)))) for s in splits}, source)


def json_in_tar(splits):
    members = sidecars(r := rows(*splits, path="{i}.jpg"))
    members |= {
        row["file_name"].replace("jpg", "json"): b'{"meta": {"Split": "%s"}}' % row["split"].encode() for row in r
    }
    return {"0.tar": pack(sorted(members.items()))}, "0.tar"


def clip_benchmark(splits):
    contents = {f"{split}/0.tar": pack(sidecars(rows(split, path="{n}.jpg")).items()) for split in splits}
    return contents | {f"{split}/nshards.txt": 1 for split in splits} | {"dataset_type.txt": b"retrieval"}, ""


LAYOUTS = {
    **{f"column of {suffix}": column(suffix) for suffix in TABLES},
    **{f"metadata.{suffix}": metadata(suffix) for suffix in ("csv", "jsonl", "parquet")},
    "metadata by name": metadata("csv", "metadata.csv"),
    "column and folders": column_and_folders,
    "metadata in each": metadata_in_each,
    "table for each": table_for_each,
    "column beside bytes": lambda s: ({"test-0.parquet": table("parquet", embedded(rows(*s)))}, ""),
    "shards": shard_for_each(""),
    "pattern": shard_for_each("data/*.parquet"),
    "folders": lambda s: (sidecars(rows(*s)), ""),
    "longer names": lambda s: (sidecars(rows(*s, path="data/my_{split}2014/{n}.jpg")), ""),
    "file names": lambda s: (sidecars(rows(*s, path="{split}_{n}.jpg")), ""),
    "tar of folders": lambda s: ({"all.tar": pack(sidecars(rows(*s)).items())}, "all.tar"),
    "tar for each": lambda s: ({f"{x}.tar": pack(sidecars(rows(x, path="{n}.jpg")).items()) for x in s}, ""),
    "json in tar": json_in_tar,
    "clip_benchmark": clip_benchmark,
}


@pytest.mark.parametrize("names", [("test", "train"), ("dev", "Training")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_use_gets_its_split(tmp_path, layout, names):
    (aside, train), (contents, name) = names, LAYOUTS[layout](names)
    source = f"{fill(tmp_path, contents)}/{name}"
    assert found(read_pairs(source, Options())) == found(read_pairs(f"{source}@train", Options(split=aside))) == [train]
    assert found(read_pairs(source, Options(split=aside))) == [aside]
    assert found(mixture.read_evaluation(source, Options(split="train"))) == [aside]
    assert found(mixture.read_evaluation(f"{source}@train", Options())) == [train]
    with pytest.raises(InputError, match="split"):
        read_pairs(f"{source}@tset", Options())
    if layout not in ("column and folders", "metadata in each", "table for each"):
        assert found(read_pairs(f"{source}@all", Options())) == sorted(names)


def test_defaults_and_their_warnings(caplog):
    def read(*splits, **options):
        caplog.clear()
        return found(memory.read(embedded(rows(*splits)), Options(**options)))

    assert read("train", "restval", "val", "test") == ["restval", "train"] and not caplog.messages
    assert read("train", "test", "val", evaluation=True) == read("train", "val", split="validation") == ["val"]
    assert read("yes", "no") == ["no", "yes"] and read("train") == ["train"] and not caplog.messages
    assert read("train", evaluation=True, split="train") == ["train"]
    assert read("0", "1") == ["0", "1"] and "all of it is read" in caplog.text and read("0", "1", split="1") == ["1"]
    with pytest.raises(InputError, match="splits test, val, and none for training"):
        read("val", "test")


@pytest.mark.parametrize(
    "folders", [("car", "train"), ("contest", "restraint"), ("cats", "dog_training", "blood_testing")]
)
def test_words_that_are_no_splits(tmp_path, folders):
    assert found(read_pairs(fill(tmp_path, sidecars(rows(*folders))), Options())) == sorted(folders)


def test_lists_that_someone_chose_are_read_whole(tmp_path, caplog):
    coco, both = rows("train2014", "val2014"), rows("train", "test")
    contents = images(coco + both) | {"coco.csv": table("csv", plain(coco)), "both.csv": table("csv", plain(both))}
    fill(tmp_path, contents | shard_for_each("")(["train", "val", "test"])[0])
    assert len(read_pairs(f"{tmp_path}/coco.csv", Options())) == 4 and not caplog.messages
    assert found(read_pairs(f"{tmp_path}/data/{{train,val}}-*", Options())) == ["train", "val"]
    assert len(read_pairs(f"{tmp_path}/both.csv@all", Options())) == 4
    assert found(read_pairs(f"{tmp_path}/both.csv@test", Options())) == ["test"]


def test_embeddings_keep_their_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(4, dtype=np.float32))
    fill(tmp_path, {"a.csv": table("csv", rows("test", "train"))})
    assert read_pairs(f"{tmp_path}/a.npy", Options()).pictures.identities[:, 1].tolist() == [2, 3]


@pytest.mark.heavy
def test_what_datasets_saves(tmp_path):
    import datasets

    def part(split):
        features = {"image": datasets.Image(), "text": datasets.Value("string")}
        features = datasets.Features(features | {"label": datasets.ClassLabel(names=["cat", "dog"])})
        texts = [row["text"] for row in rows(split)]
        columns = {"image": [{"bytes": text.encode(), "path": None} for text in texts], "text": texts, "label": [1, 0]}
        return datasets.Dataset.from_dict(columns, features)

    both = datasets.DatasetDict({"test": part("test"), "train": part("train"), "extra": part("extra")})
    both.save_to_disk(tmp_path / "set", num_shards={"train": 2})
    fill(tmp_path, {"set/train/cache-0.arrow": table("arrow", embedded(plain(rows("cached"))))})
    assert found(memory.read(both, Options())) == found(read_pairs(f"{tmp_path}/set", Options())) == ["train"]
    assert found(memory.read(both, Options(evaluation=True))) == ["test"]
    assert found(mixture.read_evaluation(f"{tmp_path}/set", Options())) == ["test"]
    assert found(read_pairs(f"{tmp_path}/set@extra", Options())) == ["extra"]
    both["train"].to_parquet(tmp_path / "a.parquet")
    for source in ("set/train", "a.parquet"):
        assert read_pairs(f"{tmp_path}/{source}", Options(caption_column="label")).captions.to_pylist() == [
            "dog",
            "cat",
        ]


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize(("name", "cells"), [("is_valid", [False, True]), ("Is Training", [1, 0])])
def test_a_column_of_yes_and_no_tells_splits(tmp_path, suffix, name, cells):
    listed = rows("train", "val", path="{i}.jpg")
    marked = [row | {name: cells[n // 2]} for n, row in enumerate(plain(listed))]
    source = f"{fill(tmp_path, images(listed) | {f'a.{suffix}': table(suffix, marked)})}/a.{suffix}"
    assert found(read_pairs(source, Options())) == ["train"]
    assert found(mixture.read_evaluation(source, Options())) == ["val"]
