import csv
import re
import shutil

import numpy as np
import pytest

import lit_jax
from benchmarks import search as benchmark
from lit_jax.main import main
from tests import markup, toys

NOTES = [markup.HOSTILE, "two\nlines \x1b[2J", "plain"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A toy with a catalogue, encoded from its own folder by relative paths."""
    shop = toys.Toy(tmp_path_factory.mktemp("shop"))
    shop.names, shop.model = (
        [name for name, _ in shop.rows[::2]],
        shutil.copytree(shop.model, shop.folder / "runs/mine"),
    )
    with (shop.folder / "products.csv").open("w", newline="") as file:
        rows = ((f"{n:03}", name, n, name.split("/")[1], NOTES[n % 3]) for n, name in enumerate(shop.names))
        csv.writer(file).writerows([("sku", "image", "price", "brand", "note"), *rows])
    flags = "--mode=encode --model=runs/mine --source=products.csv --output=photos.parquet --config.data.id_column=sku"
    fields = "--config.data.keep_columns=price,brand,note --config.eval.hub_reference=pairs.tsv"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(shop.folder)
        assert main(f"{flags} {fields}".split()) == 0
    return shop


@pytest.fixture(scope="module")
def model(shop):
    return lit_jax.load(shop.model)


def search(shop, *flags):
    return main(["--mode=search", f"--model={shop.model}", f"--index={shop.folder}/photos.parquet", *flags])


def printed_ids(capsys):
    return [re.findall(r"(?m)^  [-\d. ]+  (\d{3})  classes", part) for part in capsys.readouterr().out.split("\n\n")]


def cosines(shop, model, texts):
    return model.encode_texts(texts).astype(float) @ model.encode_images([shop.folder / x for x in shop.names]).T


def test_texts_and_images_are_searched_for_under_a_filter(shop, model, capsys):
    queries = ["--query=red cat", f"--query={shop.folder / shop.names[9]}"]
    assert search(shop, *queries, "--k=3", "--filter=price<12", "--filter=brand=green|blue") == 0
    by_text, by_picture = printed_ids(capsys)
    assert by_text == [f"{8 + n:03}" for n in np.argsort(-cosines(shop, model, "red cat")[0, 8:12])[:3]]
    assert by_picture[0] == "009" and len(by_picture) == 3
    assert search(shop, "--query=cat", "--filter=price>99") == 0
    assert capsys.readouterr().out == "cat\n  No row meets the filter.\n"


def test_hub_correction_is_asked_for_and_is_the_dense_formula(shop, model, capsys):
    plain, reference = cosines(shop, model, "a hat")[0], cosines(shop, model, [text for _, text in shop.rows])
    corrected = plain - 0.6 * np.sort(reference, axis=0)[-16:].mean(axis=0)
    assert np.argsort(plain).tolist() != np.argsort(corrected).tolist()
    stored, computed = ["--hub_correction"], [f"--config.eval.hub_reference={shop.table}"]
    for flags, scores in [([], plain), (stored, corrected), (computed, corrected)]:
        assert search(shop, "--query=a hat", "--k=32", *flags) == 0
        assert printed_ids(capsys) == [[f"{n:03}" for n in np.argsort(-scores)]]
    other = model.with_weights({name: -x for name, x in model.weights.items() if name.startswith("text_head")})
    with pytest.raises(lit_jax.InputError, match="another model's"):
        other.search("a hat", shop.folder / "photos.parquet", hub_correction=True)


def test_users_text_stays_text_in_the_terminal_and_on_the_page(shop, tmp_path, capsys):
    queries = [f"--query={markup.HOSTILE}", f"--query={shop.folder / shop.names[0]}"]
    assert search(shop, *queries, "--filter=price<3", f"--output={tmp_path}/new/hits.html") == 0
    printed, page = capsys.readouterr().out, markup.Page(tmp_path / "new/hits.html")
    assert "\x1b" not in printed and r"two\nlines \x1b[2J" in printed and len(printed.splitlines()) == 11
    assert page.is_inert() and page.texts.count(markup.HOSTILE) == 3
    assert sorted(image["alt"] for image in page.all("img"))[1:] == sorted(2 * shop.names[:3])


def test_a_page_finds_images_that_have_moved(toy, tmp_path, capsys):
    shutil.copytree(toy.folder / "classes/red", tmp_path / "here")
    model, index = f"--model={toy.model}", tmp_path / "a.npy"
    assert main(["--mode=encode", model, f"--source={tmp_path}/here", f"--output={index}"]) == 0
    (tmp_path / "here").rename(tmp_path / "there")
    (tmp_path / "there/cat.png").unlink()
    flags = ["--mode=search", model, f"--index={index}", "--query=cat", f"--output={tmp_path}/a.html"]
    assert main(flags) == 0 and "no thumbnails" in capsys.readouterr().err
    assert "dog.png" in markup.Page(tmp_path / "a.html").texts
    assert main([*flags, f"--source={tmp_path}/there"]) == 0 and len(markup.Page(tmp_path / "a.html").all("img")) == 7


def test_only_the_page_of_a_search_is_replaced(shop, tmp_path, capsys):
    page = tmp_path / "hits.html"
    for query in ("cat", "dog"):
        assert search(shop, f"--query={query}", "--k=1", f"--output={page}") == 0
    assert "dog" in markup.Page(page).texts
    for content in ("<h1>My shop</h1>", "", page.read_text().replace("<title>Search", "<title>A run's report")):
        page.write_text(content)
        assert search(shop, "--query=cat", f"--output={page}") == 1
        assert page.read_text() == content and "did not write it" in capsys.readouterr().err


def test_bad_input_gets_one_line(shop, capsys):
    for flags, words in [
        (["--query= "], "is empty"),
        (["--query=absent.jpg"], "absent.jpg does not exist"),
        (["--query=cat", "--k=0"], "at least 1"),
        (["--query=cat", "--filter=size=M"], "no column 'size'"),
        (["--query=cat", f"--output={shop.folder}/photos.parquet"], "must end in .html"),
        ([f"--query={shop.folder / shop.names[0]}", "--hub_correction"], "for searches by texts"),
    ]:
        assert search(shop, *flags) == 1
        (message,) = capsys.readouterr().err.splitlines()
        assert words in message


def test_the_benchmark_runs(capsys):
    benchmark.main(["--rows=300", "--width=8", "--repeats=2"])
    assert "hub correction" in capsys.readouterr().out


@pytest.mark.heavy
def test_the_manual_s_examples_run_and_faiss_agrees(shop, model, monkeypatch):
    monkeypatch.chdir(shop.folder)
    toys.picture(0).save("photo.jpg")
    examples = re.findall(r"```python\n(.*?)```", (toys.ROOT / "docs/search.md").read_text(), re.DOTALL)
    exec("\n".join(examples), found := {})
    for name, hub_correction in [("ids", False), ("corrected_ids", True)]:
        [hits] = model.search("a dog on a beach", "photos.parquet", 5, hub_correction=hub_correction)
        assert found[name] == [hit.id for hit in hits]
    assert len(found["by_text"]) == 5 and all(int(hit.columns["price"]) < 20 for hit in found["by_text"])


def test_captions_are_corrected_by_a_folder_of_images(shop, model, tmp_path):
    flags = ["--mode=encode", "--side=captions", f"--model={shop.model}", f"--source={shop.table}"]
    assert main([*flags, f"--output={tmp_path}/a.npy", f"--config.eval.hub_reference={shop.folder}/classes"]) == 0
    nearest = np.sort(cosines(shop, model, [text for _, text in shop.rows]), axis=1)[:, -8:]
    np.testing.assert_allclose(lit_jax.open_index(tmp_path / "a.npy").hub_bias, 0.6 * nearest.mean(axis=1), atol=1e-5)
