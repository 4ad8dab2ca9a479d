"""Many-to-many relevance, tables of queries, and leaving images out, from files as a user has them."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score

import lit_jax
from lit_jax.evaluation import gains
from lit_jax.evaluation.run import open_alone
from lit_jax.evaluation.tasks.embedder import Embedder
from lit_jax.main import main
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from tests import markup, toys

QUERIES = toys.COLOURS + toys.THINGS


@pytest.fixture(scope="module")
def model():
    return Model(toys.model(), Compute(), toys.mesh(1))


@pytest.fixture
def names(toy):
    return [name for name, _ in toy.rows[::2]]


def write(path, header, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def cosines(toy, model, names, texts=QUERIES):
    return model.encode_texts(texts).astype(np.float64) @ model.encode_images([toy.folder / x for x in names]).T


def random_grades():
    rng = np.random.default_rng(0)
    grades = rng.integers(1, 4, (12, 32)) * (rng.random((12, 32)) < 0.2)
    grades[np.arange(12), np.arange(12)] = 1
    return grades


def open_tasks(toy, **fields):
    config = toy.config(**fields)
    return open_alone(config.data, config.eval)


@pytest.mark.parametrize("spell", [lambda word, n: word, lambda word, n: word.upper() if n % 2 else word])
def test_a_model_that_is_always_right_scores_100_where_captions_repeat(model, tmp_path, monkeypatch, spell):
    for n in range(160):
        toys.picture(n).save(tmp_path / f"{n}.png")
    rows = [(f"{n}.png", spell(toys.COLOURS[n // 40], n)) for n in range(160)]
    table = write(tmp_path / "pairs.csv", ["image", "caption"], rows)

    def perfect(self, images, chosen):
        return model.encode_texts([dict(rows)[images.name(image)] for image in chosen]), chosen

    monkeypatch.setattr(Embedder, "images", perfect)
    found = lit_jax.evaluate(model, pairs=table)
    assert found.scores["image_to_text_r1"] == found.scores["text_to_image_r1"] == 1
    assert [(row, rank) for row, _, rank in found.ranks["retrieval"]] == [(row, 1) for row in range(160)]

    papers = lit_jax.evaluate(model, pairs=table, protocol="papers")
    assert papers.scores["image_to_text_r10"] == pytest.approx(10 / 40, abs=0.1)  # a caption ties with 39 copies
    assert papers.scores == lit_jax.evaluate(model, pairs=table, protocol="papers").scores
    assert [each.tasks["retrieval"]["protocol"] for each in (found, papers)] == ["relevant", "papers"]
    assert not gains.between(papers, found).keys() - {"validation_loss"}


def test_the_protocols_agree_where_no_caption_repeats(toy, model):
    papers = lit_jax.evaluate(model, pairs=toy.table, protocol="papers")
    assert papers.scores == lit_jax.evaluate(model, pairs=toy.table).scores


@pytest.mark.parametrize("group_column", [None, "caption"])
def test_pairs_with_several_right_images_a_query_score_precision_at_1(toy, model, names, tmp_path, group_column):
    grades = random_grades()
    contents = [(toy.folder / name).read_bytes() for name in names]
    rows = [{"image": contents[image], "caption": QUERIES[query]} for query, image in np.argwhere(grades)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pairs.parquet")
    found = lit_jax.evaluate(model, pairs=tmp_path / "pairs.parquet", group_column=group_column)
    named = grades.any(axis=0)
    cosine, right = cosines(toy, model, names)[:, named], grades[:, named] > 0
    for direction, scores, hits in [("text_to_image", cosine, right), ("image_to_text", cosine.T, right.T)]:
        ranked = np.take_along_axis(hits, np.argsort(-scores), axis=1)
        for k in (1, 5):
            assert found.scores[f"{direction}_r{k}"] == pytest.approx(ranked[:, :k].any(axis=1).mean())


@pytest.mark.parametrize("form", ["paths", "names", "spreadsheet", "jsonl", "parquet", "no gallery"])
def test_a_table_of_queries_scores_as_scikit_learn_does(toy, model, names, tmp_path, form):
    grades, gallery = random_grades(), toy.folder / "classes"
    by_path = form in ("paths", "no gallery")
    called = [str(toy.folder / name) if by_path else name.removeprefix("classes/") for name in names]
    judged = np.argwhere((grades > 0) | (form == "no gallery") | (np.arange(32) == 31))
    rows = [(QUERIES[query], called[image], int(grades[query, image])) for query, image in judged]
    records = [dict(zip(["query", "image", "grade"], row, strict=True)) for row in rows]
    table = write(tmp_path / "queries.csv", ["query", "image", "grade"], rows + rows[:3])
    if form == "spreadsheet":
        rows = [(query, "a title", image, f"{grade},0") for query, image, grade in rows]
        write(table, ["\ufeffSearch Query", "Title", "File Name", "Relevance"], rows, ";")
    elif form == "jsonl":
        table = tmp_path / "queries.jsonl"
        table.write_text("\n".join(map(json.dumps, records)))
    elif form == "parquet":
        table = tmp_path / "queries.parquet"
        pq.write_table(pa.Table.from_pylist(records), table)
    found = lit_jax.evaluate(model, queries=table, gallery=None if form == "no gallery" else gallery)

    cosine = cosines(toy, model, names)
    right = np.take_along_axis(grades > 0, np.argsort(-cosine), axis=1)
    best_right = np.eye(32)[np.where(grades > 0, cosine, -2).argmax(axis=1)]
    wanted = {"ndcg_at_10": ndcg_score(grades, cosine, k=10)}
    wanted["mrr"] = label_ranking_average_precision_score(best_right, cosine)  # of one label, 1 over its rank
    assert found.scores == pytest.approx(wanted | {f"precision_at_{k}": right[:, :k].mean() for k in (1, 5, 10)})
    assert (found.tasks["queries"]["queries"], found.tasks["queries"]["pictures"], found.caveats) == (12, 32, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("query,image,grade\ncat,red/cat.png,good", "'cat' and the image red/cat.png the grade 'good'"),
        ("query,image,grade\ncat,red/cat.png,1\ndog,red/dog.png,", "A grade is a number"),
        ("query,image,grade\ncat,red/cat.png,nan", "A grade is a number"),
        ("query,image,grade\ncat,red/cat.png,1\nCat,red/cat.png,2", "different grades"),
        ("query,image,grade\ncat,red/cat.png,0", "no grade above 0"),
        ("query,image\ncat,red/cat.png\ncat,pink/cat.png", "1 image.* that data.gallery lacks, such as pink/cat.png"),
        ("query,image,label\ncat,red/cat.png,7", "may hold grades or class numbers"),
        ("words,image\ncat,red/cat.png", "no column called query. Its columns are: words, image"),
        ("query,sku\ncat,17", "no image column"),
    ],
)
def test_a_faulty_table_of_queries_is_refused_when_it_is_opened(toy, tmp_path, text, message):
    (tmp_path / "queries.csv").write_text(text)
    with pytest.raises(lit_jax.InputError, match=message):
        open_tasks(toy, data__queries=tmp_path / "queries.csv", data__gallery=toy.folder / "classes")


def test_the_command_line_scores_queries_and_reports_those_without_a_right_image(toy, tmp_path):
    rows = [("cat", "red/cat.png", "yes"), ("cat", "blue/cat.png", "yes"), ("dog", "red/dog.png", "yes")]
    table = write(tmp_path / "queries.csv", ["query", "image", "relevant"], [*rows, ("hat", "red/cat.png", "no")])
    fields = [f"--config.data.queries={table}", f"--config.data.gallery={toy.folder / 'classes'}"]
    assert main(["--mode=eval", f"--model={toy.model}", f"--workdir={tmp_path / 'out'}", *fields]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    (caveat,) = results["caveats"]
    assert caveat.startswith("1 of the 3 queries") and results["tasks"]["queries"]["queries"] == 2
    page = markup.Page(tmp_path / "out/report.html")
    assert caveat in page.texts and "nDCG@10, %" in page.texts and "The ten best images for a query" in page.texts


def is_red(images, chosen):
    return np.array(["red/" in images.name(image) for image in chosen])


def test_images_that_are_left_out_score_as_if_the_data_lacked_them(toy, model, names, tmp_path):
    def tasks_of(folder, chosen):
        shutil.copytree(toy.folder / "classes", folder / "classes")
        pairs = write(folder / "pairs.csv", ["image", "caption"], [row for row in toy.rows if row[0] in chosen])
        rows = [(name.split("/")[2].removesuffix(".png"), name) for name in chosen]
        queries = write(folder / "queries.csv", ["query", "image"], rows)
        return open_tasks(toy, data__eval=pairs, data__queries=queries, data__zero_shot=folder / "classes")

    whole = tasks_of(tmp_path / "whole", names)
    reduced = whole.without(is_red)
    found = reduced.evaluate(model, None)
    wanted = tasks_of(tmp_path / "rest", names[8:]).evaluate(model, None).scores
    guesses = model.classify([toy.folder / name for name in names[8:]], toys.COLOURS).argmax(axis=1)
    wanted["zero_shot_top1"] = wanted["zero_shot_mean_per_class"] = np.mean(guesses == np.arange(8, 32) // 8)
    assert found.scores == pytest.approx(wanted)
    assert found.caveats[0] == "The model was trained on 8 of the 32 images of data.eval, so only 24 are scored."
    assert len(found.caveats) == 3 and found.caveats[0] in repr(found) and not whole.caveats
    assert [row for row, _, _ in found.ranks["retrieval"]] == list(range(16, 64))
    assert reduced.digests() == whole.digests() and [len(chosen) for _, chosen in reduced.wanted] == [24] * 3


def test_a_seen_image_takes_its_group_with_it_and_an_empty_task_is_refused(toy, names, tmp_path):
    def grouped_by(part):
        rows = [(toy.folder / name, name, name.split("/")[part]) for name in names]
        table = write(tmp_path / f"{part}.csv", ["image", "caption", "product"], rows)
        return open_tasks(toy, data__eval=table, data__group_column="product")

    ((_, left),) = grouped_by(1).without(lambda images, chosen: chosen == 3).wanted
    assert left.tolist() == list(range(8, 32))
    with pytest.raises(lit_jax.InputError, match=r"Nothing is left to score in data\.eval.* 8 of its 32 images"):
        grouped_by(2).without(is_red)
