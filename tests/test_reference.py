"""The config's fields in --help, and docs/reference.md."""

import runpy

from lit_jax import config
from lit_jax.config import reference
from tests.test_public_api import SIGNATURES
from tests.toys import ROOT


def test_every_field_has_a_short_meaning_and_its_default():
    entries = list(reference.entries())
    assert {entry.name: entry.default for entry in entries} == config.flatten(config.Config())
    assert [entry.name for entry in entries if not 10 < len(entry.meaning) < 250] == []


def test_each_default_can_be_given_back_as_the_flag_that_help_shows():
    flags = [line.removeprefix("--config.") for line in reference.help_text("config").splitlines() if line[0] != " "]
    changes = dict(flag.split("=", 1) for flag in flags)
    assert changes.keys() == config.flatten(config.Config()).keys()
    assert config.build(config.Config(), changes) == config.Config()


def test_a_word_chooses_fields_by_name_or_meaning():
    text = " ".join(reference.help_text("LoRA").split())
    assert "--config.image.lora_rank=None" in text and "batch_size" not in text
    assert "--config.remat=False" in reference.help_text("memory")
    assert "One of squash, crop, pad." in " ".join(reference.help_text("image.resize").split())
    assert reference.help_text("zebra").startswith("No field")


def test_the_page_is_made_from_todays_source():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    is_current = made == (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert is_current, "Run `uv run python docs/make_reference.py`."


def test_the_page_has_every_released_name():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    names = (name.replace("lit_jax:Model.", "Model.").replace(":", ".") for name in SIGNATURES)
    assert [name for name in names if f"# `{name}`" not in page] == []
