"""Features of the data that have to hold together."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline import sources
from input_pipeline.errors import InputError
from input_pipeline.sources import mixture
from lit_jax.training import build, data
from tests import toys
from tests.input_pipeline.sources.writers import fill, pack


def given(folder, name="en", header="caption"):
    np.save(folder / f"{name}.npy", np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32))
    rows = (",".join([f"red {name} {row}"] * len(header.split(","))) for row in range(40))
    (folder / f"{name}.csv").write_text("\n".join([header, *rows]))
    return folder / f"{name}.npy"


def test_each_parquet_tables_paths_start_from_its_own_folder(tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        toys.picture(seed).save(tmp_path / name / "1.png")
        pq.write_table(pa.table({"file_name": ["1.png"], "caption": [name]}), tmp_path / name / "metadata.parquet")
    pairs = sources.read_pairs(f"{tmp_path}/*/metadata.parquet", sources.Options())
    opened = [(tmp_path / pairs.pictures.open(picture)).resolve().parent.name for picture in pairs.picture]
    assert opened == pairs.captions.to_pylist() == ["a", "b"]


def test_an_image_held_out_of_one_array_is_held_out_of_its_copy(toy, tmp_path):
    opened = data.open_data(
        toy.config(data__train=f"{given(tmp_path)}::{given(tmp_path, 'de')}", data__eval_share=0.25)
    )
    rows = [caption.split()[-1] for caption in opened.train.captions.to_pylist()]
    assert 20 < len(set(rows)) < 40 and len(rows) == 2 * len(set(rows))


def test_given_embeddings_can_be_planned_and_mix_with_nothing_else(toy, tmp_path):
    abstract = build.abstract_step(toy.config(data__train=given(tmp_path)), toys.mesh(1))
    assert abstract.arguments[2].student.image.shape == (16, 16) and abstract.traced.out_info[1]["loss"].shape == ()
    with pytest.raises(InputError, match="images throughout"):
        mixture.read_all(f"{given(tmp_path)}::{toy.table}", sources.Options())
    with pytest.raises(InputError, match="several image columns"):
        mixture.read_all(str(given(tmp_path, header="filename,filepath,caption")), sources.Options())


def test_a_long_json_lines_table_keeps_in_step_with_its_array(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4000, 2), np.float32))
    lines = (json.dumps({"captions": [f"{row} {k}" for k in range(5)]}) for row in range(4000))
    (tmp_path / "x.jsonl").write_text("\n".join(lines))
    np.testing.assert_array_equal(
        mixture.read_all(f"{tmp_path}/x.npy", sources.Options()).picture, np.arange(20_000) // 5
    )


def test_only_the_evaluation_needs_a_language_column(toy, tmp_path):
    rows = (f"{toy.folder / name}\t{caption}\ten" for name, caption in toy.rows)
    (tmp_path / "val.tsv").write_text("\n".join(["filepath\ttitle\tlang", *rows]))
    assert len(data.open_data(toy.config(data__eval=tmp_path / "val.tsv", data__language_column="lang")).train) == 64


def test_training_takes_a_benchmarks_training_split_and_never_its_test_split_in_silence(toy, tmp_path, caplog):
    def trained_on(split):
        members = ((f"{n}.{suffix}", f"{split} {n}".encode()) for n in range(4) for suffix in ("jpg", "txt"))
        fill(
            tmp_path, {"dataset_type.txt": b"retrieval", f"{split}/nshards.txt": b"1", f"{split}/0.tar": pack(members)}
        )
        return {text.split()[0] for text in data.open_data(toy.config(data__train=tmp_path)).train.captions.to_pylist()}

    (tmp_path / "dataset_type.txt").write_text("retrieval")
    assert trained_on("test") == {"test"} and "has the split test, and all of it is read" in caplog.text
    assert trained_on("train") == {"train"}
