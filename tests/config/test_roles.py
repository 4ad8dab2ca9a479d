"""Each field says what a change of it means for resuming, and which modes read it."""

import dataclasses

import pytest

from lit_jax import config
from lit_jax.config import conditions, roles, setting
from lit_jax.config.roles import InAuto, Resume
from lit_jax.losses.registry import LOSSES
from lit_jax.models.two_tower import PARTS
from lit_jax.modes.table import MODES


def test_every_field_has_a_role_and_a_mode_that_reads_it():
    assert roles.ALL.keys() == config.flatten(config.Config()).keys()
    assert [name for name, role in roles.ALL.items() if not role.modes] == []


def test_a_field_without_a_role_is_refused():
    @dataclasses.dataclass
    class Section:
        bare: int = 0

    @dataclasses.dataclass
    class Whole:
        part: Section = setting.section(Section)  # noqa: RUF009

    with pytest.raises(TypeError, match=r"part\.bare has no role"):
        roles.collect(Whole)


def test_the_roles_know_every_mode_that_takes_a_config():
    taking = {name for name, function in MODES.items() if "config" in function.__annotations__}
    assert taking | {"auto"} == setting.EVERY_MODE


def test_every_reason_can_be_put_in_words():
    for role in roles.ALL.values():
        for condition in role.unless:
            assert "{" not in condition.reason.format(config=config.Config())


@pytest.mark.parametrize(
    "name", ["data.language_column", "data.templates", "eval.protocol", "eval.tasks", "searches", "baseline", "blend"]
)
def test_a_field_that_changes_only_the_results_finishes_a_run_again(name):
    assert roles.of(name).resume is Resume.FINISH


def test_auto_chooses_without_the_test_data():
    names = ["data.eval", "data.zero_shot", "data.queries", "data.gallery", "eval.tasks", "eval.probe_train"]
    assert {roles.of(name).in_auto for name in names} == {InAuto.WINNER}


def test_the_lists_of_built_in_parts_match_the_registries():
    """The config has its own lists, so that checking a flag need not import JAX."""
    losses = {name for name, loss in LOSSES.items() if str(loss.function.__module__).startswith("lit_jax.")}
    heads = {name for name, head in PARTS["text_head"].items() if str(head.__module__).startswith("lit_jax.")}
    assert losses == set(conditions.BUILT_IN_LOSSES)
    assert heads == set(conditions.BUILT_IN_HEADS)
