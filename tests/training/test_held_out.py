"""`data.eval_share`."""

import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sampler import Purpose, generator
from input_pipeline.sources import Options, memory, mixture, read_pairs
from lit_jax.config import DataConfig
from lit_jax.training import held_out
from lit_jax.training.checkpoints import manager as checkpoints


@pytest.fixture
def table(tmp_path):
    def table(numbers, path="{}.jpg", name="pairs.csv", **options):
        """Two captions an image, and two images an item. A caption starts with its image's number."""
        rows = (f"{path.format(n)},{n} {side},item {n // 2}\n" for n in numbers for side in ("front", "back"))
        (tmp_path / name).write_text("file,words,item\n" + "".join(rows))
        return read_pairs(str(tmp_path / name), Options(caption_column="words", **options))

    return table


def numbers(pairs):
    return {int(caption.split()[0]) for caption in pairs.captions.to_pylist()}


def held(pairs, share=0.2, seed=0, workdir=None):
    split = held_out.split(pairs, share, seed, workdir)
    assert numbers(split.train) == numbers(pairs) - numbers(split.held_out)
    return numbers(split.held_out)


def start(workdir):
    (workdir / "checkpoints/3").mkdir(parents=True)
    (workdir / "checkpoints/3" / checkpoints.MANIFEST).touch()
    (workdir / "config.json").write_text("{}")
    return workdir


@pytest.mark.parametrize("options", [{}, {"group_column": "item"}])
def test_the_split_ignores_seed_order_growth_and_place(table, options, tmp_path):
    first = held(table(range(400), **options))
    assert 50 < len(first) < 110 and (not options or first == {n ^ 1 for n in first})
    grown = table(np.random.default_rng(0).permutation(1000), "/elsewhere/{}.jpg", **options)
    assert held(grown, seed=1) & set(range(400)) == first < held(table(range(400), **options), 0.4)
    for n in range(400):
        (tmp_path / f"{n}.jpg").touch()
    assert held(mixture.join([table(range(200, 400), **options), table(range(200), **options)])) == first


def test_files_of_one_name_go_by_their_folders(table):
    first = held(table(range(200), "a/{}/photo.jpg"))
    assert 20 < len(first) < 60 and held(table(range(300), "b/{}/photo.jpg")) & set(range(200)) == first


def test_images_in_memory_go_by_content():
    rows = [(b"image %d" % n, f"{n} a") for n in range(200)]
    first = held(memory.read(rows[:100], Options()))
    assert 10 < len(first) < 30 and held(memory.read(rows[::-1], Options())) & set(range(100)) == first


def test_small_tables_have_two_groups_on_each_side(table):
    assert all(len(held(table(range(first, first + 4)), 0.5)) == 2 for first in range(20))
    with pytest.raises(InputError, match="holds out 0 of the 50"):
        held(table(range(50)), 0.001)


def test_the_workdirs_list_is_a_source(table, tmp_path):
    data = DataConfig(caption_column="words", group_column="item")
    split = held_out.split(table(range(40), group_column="item"), 0.3, 0)
    held_out.write(split, start(tmp_path / "run"), data)
    again = mixture.read_evaluation(str(tmp_path / "run/held_out.jsonl"), Options.of(data))
    assert again.captions == split.held_out.captions and again.group.max() == len(again.pictures) // 2 - 1
    assert [again.pictures.open(image) for image in again.picture] == [
        str(tmp_path / f"{caption.split()[0]}.jpg") for caption in again.captions.to_pylist()
    ]


def test_a_started_run_keeps_its_split_as_the_table_grows(table, tmp_path):
    for first in range(0, 100, 10):  # so small that the share alone would often hold out fewer than two
        split = held_out.split(table(range(first, first + 10)), 0.2, 0)
        held_out.write(split, workdir := start(tmp_path / str(first)), DataConfig())
        assert held(table(range(100)), workdir=workdir) & set(range(first, first + 10)) == numbers(split.held_out)
    (workdir / "held_out.json").write_text('{"format_version": 1, "share": 0.2, "up_to": "x"}')
    with pytest.raises(InputError, match="damaged"):
        held(table(range(100)), workdir=workdir)


def test_a_run_without_a_record_keeps_its_seeded_draw(table, tmp_path):
    workdir, drawn = start(tmp_path / "run"), set(generator(7, Purpose.HOLD_OUT).permutation(50)[:10].tolist())
    for _ in range(2):
        split = held_out.split(table(range(50)), 0.2, 7, workdir)
        assert numbers(split.held_out) == drawn != held(table(range(50)), seed=7)
        held_out.write(split, workdir, DataConfig())
    assert held(table(range(80)), seed=7, workdir=workdir) == drawn
