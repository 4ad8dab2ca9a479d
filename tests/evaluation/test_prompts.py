import contextlib
import random

import pytest

from input_pipeline.errors import InputError
from lit_jax.evaluation.benchmarks import prompts

CLASSES = ["cat", "sea lion", "train"]


def write(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "猫\nSeelöwe, der\nZug\n"),
        ("names.txt", "\ufeff猫 \r\n\r\nSeelöwe, der\r\nZug"),
        ("names.txt", "train\tZug\ncat\t猫\nsea_lion\tSeelöwe, der"),
        ("names.csv", 'My names,\n,\nfolder,name\nCat,猫\nSea_Lion,"Seelöwe, der"\ntrain,Zug\nship,Schiff\n'),
        ("names.tsv", "猫\tcat\nSeelöwe,\xa0der\tsea lion\nZug\ttrain"),
        ("names.CSV", "cat;猫;\nsea lion;Seelöwe, der;\ntrain;Zug;\n"),
        ("names.csv", '猫\n"Seelöwe, der"\nZug\n'),
        ("names.json", '["猫", "Seelöwe, der", "Zug"]'),
        ("names.json", '{"mine": ["猫", "Seelöwe, der", "Zug"]}'),
        ("names.json", '{"train": "Zug", "cat": "猫", "sea_lion": "Seelöwe, der"}'),
    ],
)
def test_class_names_as_people_save_them(tmp_path, name, text):
    assert prompts.read_class_names(write(tmp_path, name, text), CLASSES) == ["猫", "Seelöwe, der", "Zug"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("n.txt", "name\na\nb\nc", "4 names for 3 classes"),
        ("n.txt", "", "0 names for 3 classes"),
        ("n.txt", "train\ncat\nsea_lion", "in another order"),
        ("n.txt", "Löwe".encode("latin-1"), "not UTF-8"),
        ("n.csv", "cat,a\ntrain,c", "no name for the class 'sea lion'"),
        ("n.csv", "cat,a\ncat,z\nsea lion,b\ntrain,c", "both 'a' and 'z'"),
        ("n.json", "[1, 2, 3]", "must hold texts"),
        ("n.json", "[", "is not JSON"),
        ("n.json", '{"cat": 0, "sea lion": 1, "train": 2}', "must hold texts"),
        ("n.json", '["a", null, ["c"]]', "must hold texts"),
        pytest.param("n.json", "[" * 100_000, "is not JSON", id="deep"),
        pytest.param("n.json", "9" * 5000, "is not JSON", id="long number"),
    ],
)
def test_names_that_could_be_misread_are_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        prompts.read_class_names(write(tmp_path, name, text), CLASSES)


def test_templates_take_either_placeholder(tmp_path):
    for name, text in (("t.txt", "{c}的照片。\n\n a {} {x}\n"), ("t.json", '{"mine": ["{c}的照片。", "a {} {x}"]}')):
        assert prompts.read_templates(write(tmp_path, name, text)) == ["{}的照片。", "a {} {x}"]
    for text, message in (("a photo", "'a photo' needs a {}"), ("\n", "no template")):
        with pytest.raises(InputError, match=message):
            prompts.read_templates(write(tmp_path, "t.txt", text))
    with pytest.raises(InputError, match="cannot be read"):
        prompts.read_templates(tmp_path / "missing.txt")


@pytest.mark.parametrize("suffix", ["txt", "csv", "json"])
def test_any_file_gives_usable_prompts_or_an_input_error(tmp_path, suffix):
    rng = random.Random(0)
    parts = [*'[]{}",:;\t\n\n\r\0 7', '"a"', "{}", "{c}", "null", "\\ud800", "猫", *CLASSES]
    for _ in range(300):
        path = write(tmp_path, f"odd.{suffix}", "".join(rng.choices(parts, k=rng.randrange(12))))
        with contextlib.suppress(InputError):
            names = prompts.read_class_names(path, CLASSES)
            assert len(names) == 3 and all(name.strip() for name in names)
        with contextlib.suppress(InputError):
            assert all("{}" in template for template in prompts.read_templates(path))
