import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sampler import BLOCK, MixtureSampler, Sampler
from input_pipeline.sources import Options, mixture


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Each table is a list of `image,caption,item`. Images whose name starts with `gone` have no file."""
    monkeypatch.chdir(tmp_path)

    def read(*tables, exclude=None, **options):
        for number, rows in enumerate(tables):
            (tmp_path / f"{number}.csv").write_text("\n".join(["image,text,item", *rows]))
            for name in (row.split(",")[0] for row in rows if not row.startswith("gone")):
                (tmp_path / name).exists() or (tmp_path / name).touch()
        return mixture.read_all("::".join(f"{n}.csv" for n in range(len(tables))), Options(**options), exclude)

    return read


def listed(pairs):
    return [f"{pairs.pictures.name(p)},{c}" for p, c in zip(pairs.picture, pairs.captions.to_pylist(), strict=True)]


def test_an_image_of_two_sources_is_one_and_ties_their_groups(read, tmp_path):
    tables = ["a,1,hat", "b,2,hat", "c,3,cap", "d,4,cap", "e,5,"], ["f,6,x", f"{tmp_path}/b,7,x", "c,8,x", "g,9,"]
    pairs = read(*tables, group_column="item", id_column="text")
    assert listed(pairs) == ["a,1", "b,2", "c,3", "d,4", "e,5", "f,6", "b,7", "c,8", "g,9"]
    assert len(pairs.pictures) == 7 and pairs.ids == pairs.captions and pairs.source.tolist() == [0] * 5 + [1] * 4
    assert np.unique(pairs.group, return_inverse=True)[1].tolist() == [0, 0, 0, 0, 1, 0, 2]
    assert [pairs.pictures.open(p)[-1] for p in pairs.picture] == list("abcdefbcg")


def test_each_source_keeps_its_limit_of_unreadable_images(read):
    large = [f"{n},x," for n in range(100)]
    with pytest.raises(InputError, match=r"2 images of 1\.csv"):
        read(large, ["gone,x,", "a,x,"])
    pictures = read(["gone1,x,", "gone2,x,", *large], ["a,x,", "b,x,"]).pictures
    assert len(pictures) == 104 and list(pictures.unreadable.reasons) == [0, 1]
    with pytest.raises(InputError, match=r"2 images of 1\.csv"):
        pictures.unreadable.add(103, "damaged")


def test_excluded_images_leave_with_all_their_captions_and_faults(read, tmp_path, caplog):
    files.write_csv(tmp_path / "out.csv", [("filepath", "eval_filepath"), ("=b", "a"), ("gone", "a"), ("c", "a")])
    pairs = read(["a,1,", "=b,2,", "gone,3,", "=b,4,", "c,5,", "d,6,"], exclude="out.csv")
    assert listed(pairs) == ["a,1", "d,6"] and pairs.pictures.identities.all() and not pairs.pictures.unreadable.reasons
    assert listed(read(["d,1,"], exclude="out.csv")) == ["d,1"] and "lists no image of 0.csv" in caplog.text
    for table, message in {"out.csv": "leaves out every image", "absent.csv": "does not exist"}.items():
        with pytest.raises(InputError, match=message):
            read(["c,1,"], exclude=table)
    files.write_csv(tmp_path / "out.csv", [("filepath", "cosine")])
    assert listed(read(["c,1,"], exclude="out.csv")) == ["c,1"]


@pytest.mark.parametrize("alternate", [False, True])
@pytest.mark.parametrize("by_image", [False, True])
def test_weights_hold_and_each_source_runs_through_its_epochs(alternate, by_image):
    sizes, weights = np.array([60, 14, 200]), np.array([3, 1, 0.5])
    settings = ([np.arange(size) // 2 for size in sizes], weights.tolist(), 18, 0, by_image, False, alternate)
    order = MixtureSampler(*settings)
    pair, example, epoch = np.concatenate([order(step) for step in range(180)], axis=1)
    np.testing.assert_array_equal(MixtureSampler(*settings)(97), order(97))
    np.testing.assert_array_equal(pair // (1 + by_image), example)

    source = np.searchsorted(sizes.cumsum(), pair, side="right")
    counts = np.stack([np.bincount(batch, minlength=3) for batch in source.reshape(-1, 18)])
    due = np.arange(1, 181)[:, None] * 18 * weights / weights.sum()
    assert np.abs(counts.cumsum(axis=0) - due).max() <= (2 * 18 if alternate else 2)
    assert (counts.max(axis=1) == 18).all() == alternate
    for number, size in enumerate(sizes // (1 + by_image)):
        first, second = example[source == number][: 2 * size].reshape(2, size) if number < 2 else [range(size)] * 2
        assert len(set(first)) == size and set(first) == set(second)
        np.testing.assert_array_equal(epoch[source == number], np.arange(np.sum(source == number)) // size)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_host_streams_only_its_share_of_the_blocks(mixed):
    picture, batch = np.arange(256 * BLOCK), 4096
    order = (
        MixtureSampler([picture] * 2, [1, 2], batch, 0, False, True)
        if mixed
        else Sampler(picture, batch, 0, False, True)
    )
    pairs = np.stack([order(step).pair for step in range(32)])
    assert len(np.unique(pairs)) == pairs.size
    assert len(np.unique(pairs[:, -batch // 8 :] // BLOCK)) < 0.2 * len(np.unique(pairs // BLOCK))
