"""A build's messages name keys where a command's would name flags."""

import re

import pytest
import yaml

import packer
from packer import PackerError
from packer.wording import error_in_keys, in_keys
from tests.mix.support import chats, write_recipe
from tests.support import assistant, call, chat, result, rollout, user, write_jsonl

KEY = re.compile(r"`(\w+: [^`]+)`(?: under `(\w+)`)?")
PAIR = {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."}


def build(recipe):
    return packer.build(recipe, out=recipe.parent / "out", workers=1)


def follow(advice, recipe):
    """Write the keys of the advice's first choice into the recipe, as they stand."""
    assert "--" not in advice
    document = yaml.safe_load(recipe.read_text())
    for text, section in KEY.findall(re.split(r", or |\. ", advice[KEY.search(advice).start() :])[0]):
        (document.setdefault(section, {}) if section else document).update(yaml.safe_load(text))
    recipe.write_text(yaml.safe_dump(document))


@pytest.mark.parametrize(
    ("records", "keys"),
    [
        ([PAIR], {}),
        ([PAIR], {"task": "kto"}),
        ([{"q": "Sky?", "resp": "Blue."}], {}),
        ([{"user's question": "Sky?", "resp": "Blue."}], {}),
        ([chat(user("Q"), call("f", x=1), result("2"), assistant("A"))], {}),
        ([*chats(2), {"messages": 5}], {}),
        (chats(2), {"balance": {"dp": 4}}),
        ([rollout(8, group=n // 2) for n in range(5)], {"keep": "group", "balance": {"group_by": "group"}}),
        ([PAIR, PAIR | {"prompt": "Sea?"}], {"task": "dpo", "balance": {"batch_size": 3}}),
    ],
)
def test_the_advice_in_an_error_can_be_followed_as_it_is_written(records, keys, tmp_path):
    recipe = write_recipe(tmp_path, {"a": records}, **keys)
    with pytest.raises(PackerError) as error:
        build(recipe)
    cause, way_out = error.value.args
    follow(cause.partition(" Try ")[2] or way_out, recipe)
    assert build(recipe)["sources"]["a"]["samples"]


def test_init_gives_the_way_out_that_keeps_the_records(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", chats(2, is_correct=False))
    (warning,) = packer.init(data, out=tmp_path / "r.yaml")["warnings"]
    follow(warning.partition("something else,")[2], tmp_path / "r.yaml")
    assert build(tmp_path / "r.yaml")["sources"]["a"]["records"] == 2


@pytest.mark.parametrize("advice", ["To get a plan that passes", "To accept this plan"])
def test_the_advice_for_an_uneven_plan_can_be_followed_as_it_is_written(advice, tmp_path):
    recipe = write_recipe(tmp_path, {"a": chats(64)}, balance={"dp": 4, "batch_size": 1})
    failure = build(recipe)["failures"][0]
    follow(failure["detail"].partition(advice)[2], recipe)
    assert build(recipe)["ok"]


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("Pass --strip reasoning --strip tools.", "Set `strip: [reasoning, tools]`."),
        ("Then pass --keep 'a b' and go on.", "Then set `keep: [a b]` and go on."),
        ("Pass --keep no.", "Set `keep: ['no']`."),
        ("Pass --keep for the others.", "Set `keep` for the others."),
        ("`x`, which --keep names, is null.", "`x`, which `keep` names, is null."),
        ("Name the --group-by field.", "Name the `balance.group_by` field."),
        ("--split and --subset pick a part.", "`split` and `subset` pick a part."),
        ("Use --no-split-turns.", "Use `split_turns: false`."),
        ("No. Set `--template-var enable_thinking=true`.", "No. Set `template_vars: {enable_thinking: true}`."),
        ("No. Run `packer inspect x --split-turns`, with --workers 2 or --tokens-only.", None),
    ],
)
def test_only_flags_that_a_recipe_has_become_keys(flags, keys):
    assert in_keys(flags) == (keys or flags)


def test_quoted_text_and_the_names_of_fields_are_never_reworded():
    cause = """it has 'pass --strip tools', "use --add-tokens" and data/--keep (try --strip tools) or `--add-tokens`."""
    cause += " Its keys are a, --add-tokens, --split."
    assert error_in_keys(PackerError(cause, "Pass `--add-tokens`.")).args == (cause, "Set `add_tokens: true`.")
