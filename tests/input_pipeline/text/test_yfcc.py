import json
import urllib.parse

import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, mixture
from input_pipeline.text import yfcc

TITLES = {"DSC_0012": 0, "IMG 5": 0, "Picture 3": 0, "image": 0, "2008-01-05": 0, "ab12": 1, "An image": 1, "Año": 1}


def read(path, seed=0):
    pairs = yfcc.prepare(mixture.read_all(str(path), Options(yfcc=True)), seed)
    names = map(pairs.pictures.name, pairs.picture)
    return dict(zip(zip(names, pairs.kinds.tolist(), strict=True), pairs.captions.to_pylist(), strict=True))


@pytest.mark.parametrize("form", ["plain.tsv", "encoded.tsv", "lists.jsonl"])
def test_titles_are_filtered_and_tags_shuffled(tmp_path, form):
    rows = [(f"{n}.jpg", title, "IMG of a dog" * (n == 0), []) for n, title in enumerate(TITLES)]
    rows += [("t.jpg", "", "", ["new york", *"abcdefg"])]
    if form == "lists.jsonl":
        keys = ("image", "title", "description", "tags")
        lines = [json.dumps({k: v for k, v in zip(keys, row, strict=True) if v or row[0] == "0.jpg"}) for row in rows]
    else:
        code = urllib.parse.quote_plus if form == "encoded.tsv" else str
        lines = ["image\tTitle\tdescription\tuser_tags"]
        lines += ["\t".join([*map(code, row[:3]), ",".join(map(code, row[3]))]) for row in rows]
    (tmp_path / form).write_text("\n".join(lines))

    texts = read(tmp_path / form)
    tags = texts.pop(("t.jpg", yfcc.TAGS))
    kept = {(f"{n}.jpg", yfcc.TITLE): title for n, title in enumerate(TITLES) if TITLES[title]}
    assert texts == kept | {("0.jpg", yfcc.DESCRIPTION): "IMG of a dog"}
    assert "new york" in tags and sorted(word.strip(",;.") for word in tags.split()) == [*"abcdefg", "new", "york"]
    assert np.unique([read(tmp_path / form, seed)["t.jpg", yfcc.TAGS] for seed in (0, 0, 1, 2)]).size == 3


def test_a_source_of_plain_captions_is_refused(tmp_path):
    (tmp_path / "pairs.csv").write_text("image,title\na.jpg,A dog\n")
    with pytest.raises(InputError, match="title, description and tags"):
        read(tmp_path / "pairs.csv")
