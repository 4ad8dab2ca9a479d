import emoji
import pytest

from input_pipeline.errors import InputError
from input_pipeline.images import decode
from input_pipeline.sources import Options, read_pairs


def test_the_splits_are_disjoint_and_rightly_named():
    train, val = (read_pairs(f"demo:emoji/{split}", Options()) for split in ("train", "val"))
    assert len(val) == 200 and len(train) > 1500
    assert not set(train.captions.to_pylist()) & set(val.captions.to_pylist())
    assert not set(map(train.pictures.open, train.picture)) & set(map(val.pictures.open, val.picture))
    names = [emoji.demojize(val.pictures.name(index)).strip(":").replace("_", " ") for index in val.picture]
    assert names == val.captions.to_pylist()
    assert decode(val.pictures.open(0)).size == (72, 72)


def test_an_unknown_split_lists_the_known():
    with pytest.raises(InputError, match="demo:emoji/train and demo:emoji/val"):
        read_pairs("demo:emoji", Options())
