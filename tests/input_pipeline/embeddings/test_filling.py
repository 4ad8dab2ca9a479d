import types

import numpy as np
import pyarrow as pa
import pytest

from input_pipeline.embeddings import filling
from input_pipeline.embeddings.captions import Captions
from input_pipeline.embeddings.store import Provenance, Store
from input_pipeline.embeddings.wanted import Wanted
from input_pipeline.host import Host


def test_a_deadline_keeps_what_is_done_and_the_next_call_embeds_only_the_rest(tmp_path, monkeypatch):
    inputs, embedded = Captions("numbers", pa.array(map(str, range(10)))), []
    wanted = Wanted.on_every_host(inputs, None, Host())
    store = Store(tmp_path, Provenance("weights", {}, {}, 1, "float32"))
    monkeypatch.setattr(filling, "time", types.SimpleNamespace(monotonic=lambda: len(embedded)))  # a second an input

    def embed(_, chosen):
        for batch in chosen.reshape(-1, 2):
            embedded.extend(batch.tolist())
            yield batch, batch[:, None].astype(np.float32), np.ones(2, bool)

    with pytest.raises(filling.OutOfTime):
        filling.fill(store, embed, wanted, "captions", deadline=3)
    assert len(embedded) == 4 and filling.count_missing(store, [wanted]) == 6

    filling.fill(store, embed, wanted, "captions", deadline=9)  # it passes during the last batch, which is no failure
    assert sorted(embedded) == list(range(10))
    np.testing.assert_array_equal(store.read(store.find(inputs.identities))[:, 0], range(10))
