import numpy as np
import pytest

from input_pipeline.embeddings.identities import Index
from input_pipeline.io import columns


@pytest.mark.parametrize("count", [0, 1, 2, 255, 3000])
@pytest.mark.parametrize("largest", [40, 2**64], ids=["repeats", "hashes"])
def test_it_finds_the_first_row_as_a_dict_does(monkeypatch, count, largest):
    monkeypatch.setattr(columns, "CHUNK", 700)
    identities = np.random.default_rng(count).integers(largest, size=(count + 500, 2), dtype=np.uint64)
    first = {}
    for row, identity in enumerate(identities[:count].tolist()):
        first.setdefault(tuple(identity), row)
    found = Index(identities[:count]).find(identities)
    assert found.tolist() == [first.get(tuple(identity), -1) for identity in identities.tolist()]
