"""--pad-to, --epochs and --from-step, in balance, inspect and build."""

import json
import re
import shlex
import shutil
from collections import Counter
from itertools import chain

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import packer
from packer import PackerError
from packer.cli.app import app
from tests.mix.support import chats, write_recipe
from tests.promises.record import FORMAT_2, RELEASED
from tests.support import assistant, contents, read_shards, rollout, tokenized, user

COUNT = 52


def steps_in(out):
    """The sample ids of each step, over all ranks."""
    steps = {}
    for row in (row for shard in read_shards(out) for row in shard):
        steps[row["step"]] = sorted(steps.get(row["step"], []) + row["sample_ids"])
    return dict(sorted(steps.items()))


def follow(advice):
    """Run the commands that stand in backticks. Returns how many there were."""
    commands = [command for line in re.findall("`(packer [^`]* --[^`]*)`", advice) for command in line.split(" && ")]
    for command in commands:
        done = CliRunner().invoke(app, shlex.split(command)[1:])
        assert done.exit_code == 0, (command, done.exception)
    return len(commands)


def assert_sound(out):
    assert packer.check(out, max_spread=10**9, max_idle=10**9)["failures"] == []


@pytest.fixture(scope="module")
def made_once(tmp_path_factory):
    """Folders of COUNT samples, by task. Four samples in a row share their `g`."""
    folders = {task: tmp_path_factory.mktemp(task) for task in ("sft", "dpo")}
    tokenized(folders["sft"], [rollout(4 + n * 7 % 37, g=n // 4) for n in range(COUNT)], keep=["g"])
    pairs = [
        {
            "prompt": [user(f"Q{n}")],
            "chosen": [assistant("a " * (n % 9) + "b")],
            "rejected": [assistant("c")],
            "g": n // 2,
        }
        for n in range(COUNT // 2)
    ]
    tokenized(folders["dpo"], pairs, task="dpo", keep=["g"], system="S")
    return {task: folder / "packed" for task, folder in folders.items()}


@pytest.fixture
def out(made_once, tmp_path):
    return shutil.copytree(made_once["sft"], tmp_path / "packed")


SHAPES = st.fixed_dictionaries(
    {"dp": st.integers(1, 4), "pad_to": st.sampled_from([None, 1, 8])},
    optional={"batch_size": st.sampled_from([4, 8]), "max_tokens": st.sampled_from([170, 300])},
)


@pytest.mark.exhaustive
@settings(max_examples=40)
@given(
    task=st.sampled_from(["sft", "dpo"]),
    run=st.fixed_dictionaries(
        {"epochs": st.integers(1, 3), "drop_last": st.booleans(), "group_by": st.sampled_from([None, "g"])}
    ),
    shapes=st.lists(SHAPES, min_size=2, max_size=5),
    data=st.data(),
)
def test_however_often_a_run_is_resumed_each_epoch_trains_each_sample_once(
    made_once, tmp_path_factory, task, run, shapes, data
):
    out = shutil.copytree(made_once[task], tmp_path_factory.mktemp("run") / "packed")
    try:
        result = packer.balance(out, **shapes[0], **run)
    except PackerError:
        assume(False)
    history = steps_in(out)
    for shape in shapes[1:]:
        step, before = data.draw(st.sampled_from(list(steps_in(out)))), contents(out)
        try:
            result = packer.balance(out, **shape, from_step=step)
        except PackerError as error:
            assert re.search("none empty|leaves nothing", str(error)) and contents(out) == before
            continue
        assert min(steps_in(out)) == step
        history = {number: ids for number, ids in history.items() if number < step} | steps_in(out)
        assert_sound(out)

    assert list(history) == list(range(len(history)))
    edges = [*result["epoch_starts"], len(history)]
    assert len(edges) == run["epochs"] + 1
    missing = 0
    for epoch in range(run["epochs"]):
        trained = [sample for step in range(edges[epoch], edges[epoch + 1]) for sample in history[step]]
        assert len(trained) == len(set(trained)) and (run["drop_last"] or len(trained) == COUNT)
        if epoch >= (result["resumed"] or {"epoch": 0})["epoch"]:
            missing += COUNT - len(trained)
    assert sum(result["dropped"].values()) == missing


@pytest.mark.parametrize("caps", [{"batch_size": 4}, {"max_tokens": 100}])
def test_each_epoch_has_new_rows_and_the_first_has_those_of_a_plan_of_one(caps, out):
    packer.balance(out, dp=2, **caps)
    alone = list(steps_in(out).values())
    result = packer.balance(out, dp=2, epochs=3, **caps)
    steps, (_, second, third) = list(steps_in(out).values()), result["epoch_starts"]
    assert steps[:second] == alone and result["samples"] == 3 * COUNT and result["spread"] <= 1
    assert len({frozenset(map(tuple, epoch)) for epoch in (alone, steps[second:third], steps[third:])}) == 3
    assert packer.check(out)["ok"]


def test_the_spreads_of_the_epochs_do_not_add_up(tmp_path):
    tokenized(tmp_path, [rollout(10)] * 9)
    assert packer.balance(tmp_path / "packed", dp=2, batch_size=5, epochs=6)["spread"] == 0


@pytest.mark.parametrize("more", [{}, {"drop_last": True}, {"group_by": "g"}])
def test_the_same_global_batch_keeps_every_step(more, out):
    packer.balance(out, dp=3, batch_size=8, epochs=3, **more)
    unbroken = steps_in(out)
    for step, dp, batch_size in (1, 2, 12), (2, 1, 24), (4, 3, 8):
        warnings = packer.balance(out, dp=dp, batch_size=batch_size, from_step=step)["warnings"]
        assert steps_in(out) == {number: ids for number, ids in unbroken.items() if number >= step}
        assert all(warning.startswith("`packer check` will") for warning in warnings)


def test_short_steps_that_the_new_ranks_cannot_share_are_made_anew_with_a_warning(tmp_path):
    tokenized(tmp_path, [rollout(30)] * 28)
    out = tmp_path / "packed"
    packer.balance(out, dp=2, batch_size=4, max_tokens=40)
    before = steps_in(out)
    (warning,) = packer.balance(out, dp=4, batch_size=2, max_tokens=40, from_step=1)["warnings"]
    assert warning.startswith("step 2 holds other samples than it did") and steps_in(out)[1] == before[1]
    assert_sound(out)
    packer.balance(out, dp=2, batch_size=4, max_tokens=40, from_step=1)
    assert {0: before[0]} | steps_in(out) == before


def test_flags_that_are_not_repeated_stay(out):
    flags = {"batch_size": 8, "max_tokens": 200, "cost": "flops", "hidden_size": 8, "seed": 5, "pad_to": 4}
    before = packer.balance(out, dp=3, epochs=2, group_by="g", drop_last=True, **flags)["settings"]
    result = packer.balance(out, dp=2, from_step=1)
    assert result["settings"] == before | {"dp": 2, "from_step": 1}
    assert "--seed 5" in result["resumed"]["carried_over"] and result["resumed"]["trained_samples"] == 24
    assert re.match(
        r"a step now has 16 samples .* had 24\. .* --batch-size 12 --max-tokens 200\.", result["warnings"][0]
    )
    warnings = packer.balance(out, dp=2, batch_size=12, max_tokens=200, from_step=1)["warnings"]
    assert all(warning.startswith("`packer check` will") for warning in warnings)

    result = packer.balance(out, dp=2, batch_size=12, pad_to=1, from_step=1)
    assert (result["settings"]["max_tokens"], result["padding"]) == (None, 0)
    assert "the run had --max-tokens 200, and the new plan has not" in result["warnings"][0]


@pytest.mark.parametrize("through", ["library", "command"])
def test_a_flag_given_at_its_default_holds(through, out):
    packer.balance(out, dp=2, cost="flops", hidden_size=8, method="lpt", seed=5, drop_last=True, epochs=2)
    defaults = {"cost": "tokens", "method": "best", "seed": 0, "drop_last": False}
    if through == "library":
        result = packer.balance(out, dp=2, from_step=1, **defaults)
    else:
        flags = "--dp 2 --from-step 1 --cost tokens --method best --seed 0 --no-drop-last --json"
        result = json.loads(CliRunner().invoke(app, ["balance", str(out), *flags.split()]).stdout)
    assert result["settings"].items() >= defaults.items() and result["samples"] == 2 * COUNT - 16
    assert "--seed" not in result["resumed"]["carried_over"] and "--epochs 2" in result["resumed"]["carried_over"]

    # The commands that make this plan again must name them too.
    made = contents(out)
    packer.balance(out, dp=1, from_step=3)
    with pytest.raises(PackerError, match="whose first step is 3") as raised:
        packer.balance(out, dp=2, from_step=2)
    assert follow(str(raised.value)) == 2 and contents(out) == made


@pytest.mark.parametrize("between", [{"batch_size": 4}, {"max_tokens": 200}, {"batch_size": 6, "seed": 1}])
def test_a_plan_that_was_replaced_before_it_ran_changes_no_step(between, out):
    packer.balance(out, dp=3, batch_size=4, epochs=3)
    unbroken = steps_in(out)
    for step, dp in (1, 2), (6, 1), (7, 2):
        packer.balance(out, dp=2, from_step=step, **between)
        warnings = packer.balance(out, dp=dp, batch_size=12 // dp, seed=0, from_step=step)["warnings"]
        assert steps_in(out) == {number: ids for number, ids in unbroken.items() if number >= step}
        assert all(warning.startswith("`packer check` will") for warning in warnings)
        assert_sound(out)


def test_the_command_says_where_it_resumes_and_what_it_kept(out):
    packer.balance(out, dp=2, max_tokens=200, pad_to=8, epochs=2)
    text = CliRunner().invoke(app, ["balance", str(out), "--dp", "1", "--from-step", "2"]).stdout
    assert "--max-tokens 200" in text and "--pad-to 8 --epochs 2" in text and re.search(r"padding +\d+ tokens", text)
    assert re.search(r"in epoch 0, which has \d+ samples trained", text) and re.search(r"2 to \d+, in a run of 2", text)


def test_a_run_on_shards_of_the_first_release_can_be_resumed(tmp_path):
    out = shutil.copytree(RELEASED / "groups", tmp_path / "packed")
    before = steps_in(out)
    packer.balance(out, dp=1, from_step=1, epochs=2)
    after = Counter(chain(before[0], *steps_in(out).values()))
    assert after == dict.fromkeys(chain(*before.values()), 2)
    assert_sound(out)


def test_a_resumed_plan_of_format_2_can_be_replaced_before_it_runs(tmp_path):
    out = shutil.copytree(FORMAT_2 / "resumed", tmp_path / "packed")
    before = steps_in(out)
    packer.balance(out, dp=1, batch_size=4, from_step=1)
    assert steps_in(out) == before
    assert_sound(out)


def test_a_finished_run_goes_on_only_with_more_epochs(out):
    end = packer.balance(out, dp=2)["steps"]
    with pytest.raises(PackerError, match=f"past the end .* last step is {end - 1}"):
        packer.balance(out, dp=2, from_step=end + 1)
    with pytest.raises(PackerError, match=r"(?s)leaves nothing to plan.*--epochs 2 or more"):
        packer.balance(out, dp=2, from_step=end)
    assert packer.balance(out, dp=2, from_step=end, epochs=2)["epoch_starts"] == [0, end]
    assert sorted(chain(*steps_in(out).values())) == list(range(COUNT))
    assert_sound(out)


def test_a_step_before_the_first_gives_the_commands_that_make_its_plan_again(out):
    packer.balance(out, dp=3, batch_size=2, pad_to=4, epochs=2, seed=3)
    packer.balance(out, dp=2, max_tokens=90, pad_to=1, from_step=2)
    earlier = contents(out)
    packer.balance(out, dp=1, from_step=5)
    with pytest.raises(PackerError, match="whose first step is 5") as raised:
        packer.balance(out, dp=2, from_step=3)
    assert follow(str(raised.value)) == 2 and contents(out) == earlier


def test_a_rest_too_small_for_the_ranks_is_refused_or_dropped_and_can_be_taken_up_again(out):
    last = packer.balance(out, dp=1, batch_size=2, epochs=2)["epoch_starts"][1] - 1
    rest = steps_in(out)[last]
    with pytest.raises(PackerError, match=r"(?s)Epoch 0 has 2 samples left.*--drop-last.*divides 2"):
        packer.balance(out, dp=13, from_step=last)
    with pytest.raises(PackerError, match=r"(?s)--drop-last leaves nothing.*--epochs 2"):
        packer.balance(out, dp=13, from_step=last, drop_last=True, epochs=1)
    result = packer.balance(out, dp=13, from_step=last, drop_last=True)
    assert (result["dropped"], result["epoch_starts"]) == ({"last": 2}, [0, last])
    assert_sound(out)
    packer.balance(out, dp=2, batch_size=1, from_step=last)
    assert steps_in(out)[last] == rest


@pytest.mark.parametrize(("cap", "value"), [("batch_size", 1), ("max_tokens", 30)])
def test_a_rest_that_a_larger_cap_can_split_is_not_only_offered_a_loss(cap, value, tmp_path):
    tokenized(tmp_path, [rollout(20)] * 8)
    out = tmp_path / "packed"
    packer.balance(out, dp=1, **{cap: value})
    with pytest.raises(PackerError, match=f"(?s)7 samples left.*Pass a larger --{cap.replace('_', '-')}, --drop-last"):
        packer.balance(out, dp=2, from_step=1)
    assert packer.balance(out, dp=2, from_step=1, **{cap: 2 * value})["samples"] == 7


@pytest.mark.parametrize("caps", [{"batch_size": 16}, {"max_tokens": 600}])
@pytest.mark.parametrize("at_an_epochs_start", [True, False])
def test_a_kept_drop_last_that_leaves_nothing_can_be_turned_off(at_an_epochs_start, caps, out):
    start = packer.balance(out, dp=1, batch_size=2, epochs=2, drop_last=True)["epoch_starts"][1]
    flags = {"dp": 4, "from_step": start if at_an_epochs_start else start + 1, **caps}
    with pytest.raises(PackerError, match=r"(?s)--drop-last leaves nothing.*--no-drop-last"):
        packer.balance(out, **flags)
    assert packer.balance(out, drop_last=False, **flags)["dropped"] == {}


def test_incomplete_groups_are_dropped_in_each_epoch_that_is_planned(tmp_path):
    tokenized(tmp_path, [rollout(9, g=n // 2) for n in range(17)], keep=["g"])
    out, flags = tmp_path / "packed", {"batch_size": 2, "group_by": "g", "drop_incomplete": True}
    assert packer.balance(out, dp=2, epochs=3, **flags)["dropped"] == {"incomplete_group": 3}
    assert packer.balance(out, dp=1, from_step=5)["dropped"] == {"incomplete_group": 2}
    assert_sound(out)


def test_without_the_runs_shards_tokens_or_groups_nothing_is_planned(out, tmp_path):
    with pytest.raises(PackerError, match="needs the shards that the run trained on"):
        packer.balance(out, dp=2, from_step=1)
    packer.balance(out, dp=2)
    before = contents(out / "shards")
    with pytest.raises(PackerError, match="the run has no groups"):
        packer.balance(out, dp=2, from_step=1, group_by="g")
    tokenized(tmp_path, [rollout(9)] * COUNT)
    with pytest.raises(PackerError, match="tokens has changed since"):
        packer.balance(out, dp=2, from_step=1)
    assert contents(out / "shards") == before


def test_the_advice_for_an_uneven_rest_resumes_at_the_same_step_and_passes(tmp_path):
    tokenized(tmp_path, [rollout(20)] * 170)
    out = tmp_path / "packed"
    packer.balance(out, dp=2, batch_size=4)
    trained = steps_in(out)[0]
    warning = packer.balance(out, dp=8, batch_size=8, from_step=1)["warnings"][-1]
    assert packer.check(out)["failures"][0]["detail"].endswith(warning.split(". ", 1)[1])
    assert follow(warning.split(" or ")[0]) == 1 and packer.check(out)["ok"]
    assert min(steps_in(out)) == 1 and not set(trained) & set(chain(*steps_in(out).values()))


def test_a_sample_that_only_its_padding_makes_too_long_gets_a_length_that_fits(tmp_path):
    records = [rollout(length) for length in (99, 96, 30)]
    tokenized(tmp_path, records)
    with pytest.raises(PackerError, match=r"(?s)104 tokens with its padding.*--max-length 96"):
        packer.balance(tmp_path / "packed", dp=1, max_tokens=100, pad_to=8)
    tokenized(tmp_path, records, max_length=96)
    assert packer.balance(tmp_path / "packed", dp=1, max_tokens=100, pad_to=8)["samples"] >= 2


@pytest.mark.parametrize("wrong", [{"pad_to": 10**9}, {"pad_to": 64, "max_tokens": 50}, {"epochs": 10**9}])
def test_a_flag_that_cannot_be_meant_is_refused(wrong, out):
    with pytest.raises(ValueError, match="^--" + next(iter(wrong)).replace("_", "-")):
        packer.balance(out, dp=1, **wrong)


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_inspect_finds_each_sample_in_its_padded_row_of_a_resumed_run(task, made_once, tmp_path):
    out = shutil.copytree(made_once[task], tmp_path / "packed")
    packer.balance(out, dp=3, batch_size=4, pad_to=16, epochs=2)
    step = packer.balance(out, dp=2, from_step=2)["epoch_starts"][1]
    views = packer.inspect(out, rank=1, step=step, tokens=True)["samples"]
    row = read_shards(out)[1][step - 2]
    assert [view["sample"] for view in views] == row["sample_ids"]
    for view, length in zip(views, row["seq_lengths"], strict=True):
        assert row["input_ids"][view["offset"] :][: view["length"]] == [token["id"] for token in view["tokens"]]
        assert (view["epoch"], view["length"] + view["padding"]) == (1, length)
    assert "with no loss" in CliRunner().invoke(app, ["inspect", str(out), "--rank", "1", "--step", "2"]).stdout
    with pytest.raises(PackerError, match="a step from 2 to"):
        packer.inspect(out, rank=0, step=1)


def test_a_recipe_pads_both_parts_and_repeats_and_resumes_only_the_training_part(tmp_path):
    def build(**balance):
        recipe = write_recipe(tmp_path, {"a": chats(80)}, validation=0.2, balance=balance)
        return packer.build(recipe, out=tmp_path / "out", workers=1)

    with pytest.raises(PackerError, match="`from_step` needs the shards that the run trained on"):
        build(dp=2, from_step=3)
    first = build(dp=3, batch_size=2, pad_to=8, epochs=2, seed=5)
    count, unbroken = first["sources"]["a"]["samples"], steps_in(tmp_path / "out/train")
    assert Counter(chain(*unbroken.values())) == dict.fromkeys(range(count), 2)
    with pytest.raises(PackerError, match=f"past the end of {tmp_path}/out/train/shards"):
        build(dp=2, from_step=999)

    build(dp=2, batch_size=3, from_step=3)
    assert steps_in(tmp_path / "out/train") == {step: ids for step, ids in unbroken.items() if step >= 3}
    validation = json.loads((tmp_path / "out/validation/shards/manifest.json").read_text())["settings"]
    assert (validation["pad_to"], validation["epochs"], validation["from_step"]) == (8, 1, None)
    assert_sound(tmp_path / "out/train")

    build(dp=2, seed=0, from_step=4)
    assert json.loads((tmp_path / "out/train/shards/manifest.json").read_text())["settings"]["seed"] == 0
