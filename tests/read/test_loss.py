"""Text that a record marks as not to be trained, and keys that packer does not read."""

import re

import pytest

from packer.errors import InvalidRecord, OfNoUse, PackerError
from tests.read.layouts import read, text
from tests.support import assistant, call, chat, moss, rollout, system, tokenized, user

OFF = [
    *({name: 0} for name in ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")),
    *({name: False} for name in ("loss", "train", "training", "trainable", "output_with_loss")),
    {"masked": True},
    {"Weight": "0,0"},
    {"train": "FALSE"},
    {"train": True, "weight": 0},
]


@pytest.mark.parametrize("switch", OFF, ids=str)
def test_each_switch_works_on_a_record_a_message_a_pair_and_a_part(switch):
    assert read(chat(user("Q"), assistant("A"), **switch))[0].muted == {0, 1}
    assert read(chat(user("Q"), assistant("A", **switch), assistant("B")))[0].muted == {1}
    assert read({"conversation": [{"input": "Q", "output": "A", **switch}]})[0].muted == {1}
    parts = [text("a"), text("bc", **switch), text("d")]
    assert read(chat(assistant(parts), system="S"))[0].weighted_text == {1: [(1, 3, 0)]}


@pytest.mark.parametrize("record", [rollout(4), moss(("a",) * 5), {"text": "Plain."}])
@pytest.mark.parametrize("switch", [{"weight": 0}, {"trainable": "false"}])
def test_a_switch_on_any_other_record_leaves_nothing_to_train(record, switch):
    with pytest.raises(OfNoUse):
        read(record | switch)


@pytest.mark.parametrize("record", [{"prompt": "Q", "completion": "A"}, rollout(4), moss(("a",) * 5)])
@pytest.mark.parametrize("label", [0, 0.0, False, "0", "False"])
def test_a_label_that_says_bad_is_refused_in_every_layout(record, label):
    with pytest.raises(InvalidRecord, match="marks the answer as one to avoid"):
        read(record | {"label": label})
    assert read(record | {"label": 1})[1] == set()


def detail(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


@pytest.mark.parametrize(
    ("details", "muted", "weighted_text"),
    [
        ([detail(0, 1, False), detail(2, 5, True)], set(), {0: [(0, 2, 0)]}),
        ([detail(2.0, "3", True)], set(), {0: [(0, 2, 0), (4, 6, 0)]}),
        ([detail(2, 2, False), detail(0, 99, True)], set(), {0: [(2, 3, 0)]}),
        ([detail(0, 5, True)], set(), None),
        ([detail(0, 5, False)], {0}, None),
        ([], {0}, None),
    ],
)
def test_train_detail_trains_only_its_ranges_and_includes_their_ends(details, muted, weighted_text):
    conversation, _ = read(chat(assistant("ab龘def", train_detail=details)))
    assert conversation.messages == [assistant("ab龘def")]
    assert (conversation.muted, conversation.weighted_text) == (muted, weighted_text)


@pytest.mark.parametrize(
    ("entries", "kind"),
    [
        ([assistant([{"type": "thinking", "thinking": "T", "train": False}, text("A")])], "reasoning"),
        ([assistant("A", reasoning_content=[text("T", weight=0)])], "reasoning"),
        ([assistant("A", reasoning_content="T", reasoning_training_detail=[detail(0, 0, False)])], "reasoning"),
        ([assistant("T", channel="analysis", weight=0), assistant("A", channel="final")], "reasoning"),
        ([assistant([text("A"), {"type": "tool_use", "name": "f", "train": False}])], "tools"),
    ],
)
def test_loss_that_cannot_be_switched_off_alone_is_refused_with_a_flag_that_works(entries, kind):
    with pytest.raises(InvalidRecord) as caught:
        read(chat(*entries))
    assert f"--strip {kind}" in caught.value.way_out
    conversation, _ = read(chat(*entries), strip=[kind])
    assert (conversation.muted, conversation.weighted_text) == (set(), None)


@pytest.mark.parametrize(
    "entries",
    [
        [assistant("T", channel="analysis"), assistant("A", channel="final", weight=0)],
        [assistant("Well.", channel="commentary"), assistant("{}", recipient="functions.f", weight=0)],
        [{"type": "reasoning", "summary": [text("T")]}, assistant("A", train=False)],
    ],
)
def test_a_switch_on_the_end_of_an_answer_in_several_messages_mutes_all_of_it(entries):
    conversation, findings = read(chat(*entries))
    assert (len(conversation.messages), conversation.muted, conversation.weighted_text) == (1, {0}, None)
    assert findings == {"changed:whole_answer_muted"}


TWO_TURNS = [user("Q"), assistant("A"), user("R"), assistant("B")]


@pytest.mark.parametrize(
    "mask",
    [
        {"loss_mask": [0, 0, 0, 1]},
        {"loss_mask": "[0, 0, 0, 1]"},
        {"weights": [1.0, 0.0, None, 1.0]},
        {"trainable": [False, False, False, True]},
        {"masked": [1, 1, 1, 0]},
    ],
    ids=str,
)
def test_a_mask_with_a_value_for_each_message_is_applied(mask):
    for entries in (TWO_TURNS, ["Q", "A", "R", "B"]):
        conversation, findings = read(chat(*entries, system="S", **mask))
        assert conversation.muted & {2, 4} == {2} and findings == {"changed:message_mask_applied"}


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ({"loss_mask": [0, 1]}, "loss_mask has 2 values, but messages has 4"),
        ({"loss_mask": [0, 2, 0, 1]}, "loss_mask[1] is 2"),
        ({"message_weights": [1, 0.5, 1, 1]}, "looks as if it switched loss off"),
        ({"train_on": [False, False, False, True]}, "looks as if it switched loss off"),
        ({"is_correct": [False, True]}, "judges each step"),
        ({"mask": [0, 1, 0, 0]}, "looks as if it switched loss off"),
    ],
)
def test_a_mask_that_does_not_fit_or_may_be_the_other_way_round_is_refused(mask, words):
    with pytest.raises(InvalidRecord) as caught:
        read(chat(*TWO_TURNS, **mask))
    assert words in caught.value.detail


@pytest.mark.parametrize(
    "empty",
    [assistant(""), assistant(None), assistant(" \n"), assistant("<think>T</think>\n"), assistant("", reasoning="T")],
    ids=str,
)
def test_an_empty_answer_has_no_loss_unless_it_has_a_weight(empty):
    conversation, findings = read(chat(user("Q"), empty, *TWO_TURNS))
    assert (conversation.muted, findings) == ({1}, {"changed:empty_answer_muted"})
    for record in (chat(empty | {"weight": 1}), chat(empty, train=True), chat(empty, loss_mask=[1])):
        assert not read(record)[0].muted
    assert read(chat(empty | {"weight": 0}))[1] == set()


@pytest.mark.parametrize("answer", [call("f"), assistant("Done.\n</think>"), assistant("<think>T</think>A</think>")])
def test_a_call_or_a_tag_is_no_empty_answer(answer):
    assert not read(chat(user("Q"), answer))[0].muted


def test_an_empty_last_answer_moves_no_loss_to_an_earlier_one(tmp_path):
    records = [chat(*TWO_TURNS), chat(*TWO_TURNS, user("S"), assistant("")), {"instruction": "Q", "output": ""}]
    summary, _ = tokenized(tmp_path, records, train_on="last")
    assert (summary["kept"], summary["rejected_by_reason"]) == (1, {"nothing_trained": 2})
    assert summary["changed_by_reason"] == {"empty_answer_muted": 2}


def test_an_empty_reply_in_moss_markup_is_counted():
    assert read(moss(("a",) * 5, ("a", "a", "a", "a", "")))[1] == {"changed:empty_answer_muted"}


@pytest.mark.parametrize(
    "entry",
    [
        assistant("A", mask=1),
        assistant("A", doNotTrain=True),
        assistant([text("A", token_weights=[0])]),
        assistant("", tool_calls=[{"name": "f", "arguments": {}, "skip_loss": True}]),
    ],
)
def test_an_unknown_key_in_an_answer_that_looks_like_a_switch_is_refused(entry):
    with pytest.raises(InvalidRecord, match="looks as if it switched loss off"):
        read(chat(entry))


def test_a_word_that_only_holds_the_letters_of_a_switch_is_none():
    _, findings = read(chat(assistant("A", constraints=1, glossary=1), call("f", weight=0)))
    assert findings == {"unread:messages[].constraints", "unread:messages[].glossary"}


def test_a_records_column_with_another_meaning_stays_unread():
    conversation, findings = read(chat(assistant("A"), loss=2.3, weight="70 kg"))
    assert not conversation.muted and {"unread:loss", "unread:weight"} < findings


@pytest.mark.parametrize("weight", [-1, float("inf"), 1e39])
def test_a_weight_out_of_range_is_refused_wherever_it_stands(weight):
    of_record = [chat(*TWO_TURNS, loss_weight=weight), chat(*TWO_TURNS, weights=[0, 1, 0, weight])]
    of_record.append(rollout(2, loss_weights=[1, weight]))
    answers = [assistant("A", weight=weight), assistant([text("A", loss_scale=weight)])]
    for record in (*of_record, *map(chat, answers), chat(assistant("A", metadata={"weight": weight}))):
        with pytest.raises(InvalidRecord, match="a weight must be from 0 to 1,000,000"):
            read(record)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (assistant("A", metadata={"weight": 2}), "cannot tell whether that weighs the loss"),
        (user([text("a", weight=2), text("b")]), "which only those of an answer can"),
        (assistant("A", reasoning_content=[text("a", weight=2), text("b")]), "the thoughts of .* differ"),
    ],
)
def test_a_weight_that_packer_cannot_place_is_refused(message, words):
    with pytest.raises(InvalidRecord, match=words):
        read(chat(message))


AGAINST = [
    {"is_desirable": False},
    {"isCorrect": 0},
    {"tests_passed": "False"},
    {"thumbs_up": False},
    {"rejected": True},
    {"is_not_valid": True},
    {"label": -1},
    {"label": "no"},
    {"label": "Bad"},
    {"user_feedback": "thumbs_down"},
    {"correctness": False},
    {"skip": True},
    {"use_for_training": False},
    {"do_not_train": 1},
    {"train_on_response": False},
    {"mask_answer": True},
    {"is_correct_answer": False},
    {"eval_solved": 0},
    {"correctness_math_verify": False},
    {"metadata": {"review": {"verdict": "incorrect"}}},
    {"extra": '{"exclude": true}'},
]


@pytest.mark.parametrize("field", AGAINST, ids=str)
def test_an_unread_verdict_makes_the_record_invalid_until_it_is_kept(field):
    for record in ({"prompt": "Q", "completion": "A"}, chat(*TWO_TURNS), {"text": "T"}, moss(("a",) * 5), rollout(4)):
        with pytest.raises(InvalidRecord) as caught:
            read(record | field)
        assert repr(read(record | field, keep=re.findall(r"--keep (\w+)", caught.value.way_out))) == repr(read(record))
    with pytest.raises(InvalidRecord):
        read(chat(user("Q"), assistant("A", **field)))


def test_a_verdict_on_what_has_no_loss_is_no_fault():
    assert read(chat(user("Q") | {"valid": False}, assistant("A", correct=False, weight=0)))[0].muted == {1}
    assert read({"prompt": [user("Q"), assistant("A", correct=False), user("R")], "completion": "B"})


def test_the_flags_that_an_unread_verdict_advises_learn_from_it(tmp_path):
    records = [{"prompt": "Q", "completion": "A", "review": {"rating": word}} for word in ("good", "bad")]
    with pytest.raises(PackerError, match=r"--task kto --column label=review\.rating"):
        tokenized(tmp_path, records)
    options = {"columns": {"label": "review.rating"}}
    assert [sample["label"] for sample in tokenized(tmp_path, records, task="kto", **options)[1]] == [True, False]
    assert tokenized(tmp_path, records, skip_invalid=True, **options)[0]["rejected_by_reason"] == {"not_to_imitate": 1}


@pytest.mark.parametrize(
    "field",
    [
        *(
            {name: 0}
            for name in ("score", "reward", "rating", "correctness", "quality", "num_passed", "correct_answer")
        ),
        *({"reward": -1}, {"rating": -1}, {"label": "math"}, {"label": 3}, {"is_correct": True}, {"skip": False}),
        *({"prompt_is_safe": False}, {"input_quality": "poor"}, {"store": False}, {"stats": {"loss": 0.0}}),
        *({"in_gsm8k_train": False}, {"tool_use": False}, {"molecular_weight": 0}, {"val_loss": 0}, {"labels": [0, 5]}),
    ],
    ids=str,
)
def test_a_score_or_a_class_is_no_verdict(field):
    assert read({"prompt": "Q", "completion": "A", **field})[0].muted == set()


def test_a_label_that_the_answer_repeats_is_its_class():
    assert read({"prompt": "Its mood?", "completion": "Negative.", "label": "negative"})[0].muted == set()
    for field in ({"label": "negative"}, {"is_correct": False}):
        with pytest.raises(InvalidRecord, match="the answer is bad"):
            read({"prompt": "Is it so?", "completion": "False", **field})


def test_loss_switched_on_for_a_question_gets_a_warning():
    assert read(chat(user("Q") | {"train": True}, assistant("A")))[1] == {"odd:loss_on_prompt"}


def test_every_key_is_counted_and_only_those_that_may_be_text_get_a_warning(tmp_path):
    answer = assistant([text("A", cache_control={"type": "ephemeral"})], logprob=-1.5, critique="It is far too short.")
    records = [
        chat(user("Name one metal for me"), answer, answer, id=1, prompt="Name one metal for me", source="Open Orca"),
        chat(system("S") | {"functions": "[f]"}, user("Q"), assistant("A"), id=2, completion="other", note=""),
        moss(("a",) * 5) | {"id": 3, "category": "poems"},
        rollout(4, id=4, response_mask=[1]),
    ]
    summary, _ = tokenized(tmp_path, records, keep="id", chat_template="model", strip=["reasoning", "tools"])
    warned = ["completion", "messages[].critique", "messages[].functions", "response_mask"]
    counted = ["category", "messages[].content[].cache_control", "messages[].logprob", "prompt", "source"]
    assert summary["unread_keys"] == dict.fromkeys(warned + counted, 1)
    (warning,) = summary["input_warnings"]
    assert f"did not read: {', '.join(f'{key} (1)' for key in warned)}." in warning and warning in summary["warnings"]
