import emoji
import pytest

from input_pipeline.errors import InputError
from input_pipeline.images import decode
from input_pipeline.sources import Options, read_pairs


def test_the_splits_are_disjoint_and_rightly_named():
    train, val = (read_pairs(f"demo:emoji/{split}", Options()) for split in ("train", "val"))
    assert len(val) == 200 and len(train) > 1500
    assert not set(train.captions.to_pylist()) & set(val.captions.to_pylist())
    assert not set(map(train.images.open, train.image)) & set(map(val.images.open, val.image))
    names = [emoji.demojize(val.images.name(index)).strip(":").replace("_", " ") for index in val.image]
    assert names == val.captions.to_pylist()
    assert decode(val.images.open(0)).size == (72, 72)


def test_an_unknown_split_lists_the_known():
    with pytest.raises(InputError, match="demo:emoji/train and demo:emoji/val"):
        read_pairs("demo:emoji", Options())
