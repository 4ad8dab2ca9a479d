"""The random order and the folds of auto, on tables with copies, groups and near-copies."""

import dataclasses

import numpy as np
import pytest

from input_pipeline.folds import RandomOrder
from input_pipeline.host_data import HostData
from input_pipeline.near_copies import Clusters
from input_pipeline.seen import Seen
from input_pipeline.sources import Options, read_pairs


def table(folder, contents, groups):
    """The files need not be images, since nothing here decodes them."""
    lines = ["filepath\ttitle\tproduct\n"]
    for number, (content, group) in enumerate(zip(contents, groups, strict=True)):
        (folder / f"{number}.png").write_text(f"image {content}")
        lines += [f"{number}.png\tcaption {number} {each}\t{group}\n" for each in range(1 + number % 2)]
    (folder / "pairs.tsv").write_text("".join(lines))
    return HostData([read_pairs(str(folder / "pairs.tsv"), Options(group_column="product"))])


def numbers(pairs):
    return {int(pairs.pictures.name(image).removesuffix(".png")) for image in pairs.picture}


@pytest.mark.parametrize("seed", range(4))
def test_folds_divide_the_first_images_and_never_part_what_belongs_together(tmp_path, seed):
    rng, size = np.random.default_rng(seed), 200
    contents, groups, near = (
        np.where(rng.random(size) < 0.1, rng.integers(size, size=size), range(size)) for _ in "123"
    )
    order, count = RandomOrder(table(tmp_path, contents, groups)), rng.integers(80, size + 1)
    first = numbers(order.first(count).pairs)
    assert len(first) == count and numbers(order.first(count - 20).pairs) < first

    folds = order.folds(count, Clusters(near, np.zeros((0, 2), int)), Seen())
    scored = [numbers(fold.held_out) for fold in folds]
    assert len(folds) == 5 and sorted(number for each in scored for number in each) == sorted(first)
    for fold, held in zip(folds, scored, strict=True):
        assert numbers(fold.training(count).pairs) == first - held
        held, trained = list(held), list(numbers(fold.training(size).pairs))  # another method may have embedded more
        assert not set(contents[held]) & set(contents[trained]) and not set(groups[held]) & set(groups[trained])
        assert not set(near[held]) & set(trained) and not set(near[trained]) & set(held)


def test_a_placeholder_and_what_a_model_has_seen_train_and_are_never_scored(tmp_path):
    data = table(tmp_path, [0] * 30 + list(range(30, 100)), range(100))
    order = RandomOrder(data)
    folds = order.folds(100, None, Seen.of(data.content_hashes[0][30:50]))
    assert set().union(*(numbers(fold.held_out) for fold in folds)) == set(range(50, 100))
    assert all(numbers(fold.training(100).pairs) >= set(range(50)) for fold in folds)


def test_a_small_source_of_a_weighted_mixture_is_among_the_first(tmp_path):
    pairs = table(tmp_path, range(300), range(300)).pairs
    mixed = HostData([dataclasses.replace(pairs, source=(pairs.picture >= 280).astype(int))])
    assert len(numbers(RandomOrder(mixed, (3, 1)).first(40).pairs) & set(range(280, 300))) == 10
