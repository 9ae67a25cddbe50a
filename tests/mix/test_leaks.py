"""No question is on both sides of the split, and no test question is trained on."""

import random
import unicodedata

import pytest

from tests.mix.support import built, chats, places, rejected, sentence
from tests.support import assistant, chat, mask_of, read_samples, user, write_jsonl

QUESTION = "Which river flows through the old town of Prague?"
BOILERPLATE = "Solve the following problem step by step, and then put the final answer in a box at the very end please."
CHATML = "<|im_start|>system\n{0} {0}<|im_end|>\n<|im_start|>user\n{1}<|im_end|>\n<|im_start|>assistant\n"


def lines(part):
    return {line for _, line in places(part)}


def test_a_greeting_before_the_first_question_does_not_decide_the_part(tmp_path):
    data = [chat(assistant("Hello."), *record["messages"]) for record in chats(60)]
    built(tmp_path / "whole", {"a": data}, validation=0.3)
    built(tmp_path / "turns", {"a": data}, validation=0.3, split_turns=True)
    assert lines(tmp_path / "turns/out/validation") == lines(tmp_path / "whole/out/validation") != set()


@pytest.mark.parametrize(("trained", "tested"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_test_question_is_found_however_its_accents_are_encoded(trained, tested, tmp_path):
    questions = ["Thủ đô của Việt Nam là gì?", "프라하의 구시가지를 흐르는 강은 무엇입니까?"]
    write_jsonl(tmp_path / "test.jsonl", [{"question": unicodedata.normalize(tested, text)} for text in questions])
    data = [chat(user(unicodedata.normalize(trained, text)), assistant("Yes.")) for text in questions]
    result = built(tmp_path, {"a": data + chats(3)}, decontaminate=["test.jsonl"])
    assert result["sources"]["a"]["dropped"] == {"contaminated": 2}


def test_groups_that_share_a_question_are_never_on_both_sides(tmp_path):
    rng = random.Random(0)
    asked = [(f"question {rng.randrange(200)}", number // 2) for number in range(160)]
    data = [chat(user(question), assistant(sentence(rng, 5)), g=group) for question, group in asked]
    keys = {"keep": ["g"], "balance": {"group_by": "g", "max_tokens": 4096}, "validation": 0.6}
    result = built(tmp_path, {"a": data}, **keys)
    train, held_out = ({asked[line - 1] for line in lines(tmp_path / "out" / part)} for part in ("train", "validation"))
    assert held_out and not result["sources"]["a"]["dropped"]
    for question_or_group in (0, 1):
        assert not {its[question_or_group] for its in train} & {its[question_or_group] for its in held_out}


def held_out(folder, source):
    return {line for name, line in places(folder / "out/validation") if name == f"{source}.jsonl"}


def conversation(*asked):
    return chat(*(message for text in asked for message in (user(text), assistant("So it is."))))


def questions(count, seed=0, words=10):
    rng = random.Random(seed)
    return [sentence(rng, words) for _ in range(count)]


@pytest.mark.parametrize(
    "turns",
    [
        ["Hi!", "{}"],
        ["Good morning, I hope that you are well today.", "{}"],
        ["{}", "Could you say more about that?", "Thanks"],
        ["Hello", "{}", "Continue"],
    ],
)
def test_what_many_records_say_around_their_question_neither_joins_nor_parts_them(turns, tmp_path):
    bare = [conversation(question) for question in questions(40)]
    built(tmp_path, {"bare": bare}, validation=0.3)
    expected = held_out(tmp_path, "bare")
    around = [conversation(*(turn.format(question) for turn in turns)) for question in questions(40)]
    built(tmp_path, {"around": [*around, conversation("Hi!")], "bare": bare}, validation=0.3)
    assert held_out(tmp_path, "around") - {41} == held_out(tmp_path, "bare") == expected != set()


def pair(start):
    return {"chosen": start + "Paris.", "rejected": start + "Rome."}


@pytest.mark.parametrize(
    "layout",
    [
        lambda own, question: conversation(own, question),
        lambda own, question: conversation(f"{BOILERPLATE}\n\nQuestion: {question}"),
        lambda own, question: conversation(f"{question[:2]}'{question[2:]}".upper()),
        lambda own, question: {"text": f"{question} {own}"},
        lambda own, question: {"prompt": CHATML.format(own, question), "completion": "No."},
        lambda own, question: {"text": f"Human: {own}\n\nAssistant: Yes.\n\nHuman: {question}\n\nAssistant: No."},
    ],
)
def test_a_question_is_in_one_part_in_whichever_turn_or_layout_it_stands(layout, tmp_path):
    asked = questions(30, words=7)
    other = [layout(own, question) for own, question in zip(questions(30, 1), asked, strict=True)]
    built(tmp_path, {"a": list(map(conversation, asked)), "b": other}, validation=0.4)
    assert held_out(tmp_path, "a") == held_out(tmp_path, "b") != set()


@pytest.mark.parametrize("words", [2, 9])
def test_a_question_is_in_one_part_whatever_many_messages_say_around_it(words, tmp_path):
    forms = ["{}?", "Hi! {}?", "Solve it.\nProblem: {}?\nAnswer:", BOILERPLATE + "\n{}? Think well.", "请回答：{}？"]
    sources = {
        f"s{number}": [conversation(form.format(question)) for question in questions(20, words=words)]
        for number, form in enumerate(forms)
    }
    built(tmp_path, sources, validation=0.5)
    first, *others = (held_out(tmp_path, name) for name in sources)
    assert others == [first] * len(others) and 3 < len(first) < 17


def test_token_ids_go_with_the_conversations_that_they_were_made_of(tmp_path):
    built(tmp_path, {"a": chats(30)})
    ids = [{"input_ids": it["input_ids"], "loss_mask": mask_of(it)} for it in read_samples(tmp_path / "out/train")]
    result = built(tmp_path, {"a": {"data": chats(30), "system": "Be brief."}, "ids": ids}, validation=0.4)
    assert held_out(tmp_path, "a") == held_out(tmp_path, "ids") != set() and not result["warnings"]


@pytest.mark.parametrize("form", ["\n\nHuman: {}\n\nAssistant: ", "{}? ", "{}. ", BOILERPLATE + " {} "])
@pytest.mark.parametrize("words", [3, 20])
def test_whole_texts_are_held_out_by_their_question_and_not_by_how_their_answers_open(form, words, tmp_path):
    starts = [form.format(question) for question in questions(20, words=words)]
    sources = {"a": [pair(start + "It is ") for start in starts], "b": [pair(start + "I say ") for start in starts]}
    built(tmp_path, sources, task="dpo", validation=0.5)
    assert held_out(tmp_path, "a") == held_out(tmp_path, "b") and 3 < len(held_out(tmp_path, "a")) < 17


def test_a_plain_text_is_in_one_part_wherever_it_is_cut_and_whatever_its_end(tmp_path):
    texts = questions(30, words=60)
    whole = [{"text": text + " The end."} for text in texts]
    sources = {"a": whole, "b": {"data": whole, "max_length": 24}, "c": [{"text": text[:99]} for text in texts]}
    built(tmp_path, sources, validation=0.4)
    assert held_out(tmp_path, "a") == held_out(tmp_path, "b") == held_out(tmp_path, "c")
    assert 5 < len(held_out(tmp_path, "a")) < 20


def test_a_popular_question_stays_in_one_part_and_the_share_is_made_up_from_the_rest(tmp_path):
    data = [conversation(QUESTION, follow_up) for follow_up in questions(90, 1)] + chats(210)
    for seed in range(3):
        result = built(tmp_path, {"a": data}, validation={"share": 0.2, "seed": seed})
        assert min(held_out(tmp_path, "a")) > 90 and 48 <= len(held_out(tmp_path, "a")) <= 72
        assert result["warnings"][0].startswith("90 records share questions or groups with so many others")


def test_a_question_of_three_words_that_opens_many_conversations_is_no_greeting(tmp_path):
    data = [conversation("Who are you?", follow_up) for follow_up in questions(12, 1)] + chats(30)
    built(tmp_path, {"a": data}, validation=0.5)
    assert len(held_out(tmp_path, "a") & set(range(1, 13))) in (0, 12)


def test_only_the_seed_of_validation_moves_the_split(tmp_path):
    def split(**keys):
        built(tmp_path, {"a": chats(40)}, **keys)
        return held_out(tmp_path, "a")

    assert split(validation=0.3) == split(validation=0.3, seed=1) == split(validation={"share": 0.3})
    assert split(validation=0.3) != split(validation={"share": 0.3, "seed": 1})


@pytest.mark.parametrize("others", [0, 3])
@pytest.mark.parametrize(("own", "beside"), [("question", "context"), ("input", "instruction")])
def test_a_test_question_is_found_without_the_field_beside_it(own, beside, others, tmp_path):
    rng = random.Random(5)
    questions = [*(sentence(rng, 9) for _ in range(others)), QUESTION]
    write_jsonl(tmp_path / "test.jsonl", [{beside: sentence(rng, 60), own: question} for question in questions])
    built(tmp_path, {"a": [*chats(2), chat(user(QUESTION), assistant("No idea."))]}, decontaminate="test.jsonl")
    (entry,) = rejected(tmp_path / "out").values()
    assert entry["line"] == 3 and entry["matched"] == {"source": "test.jsonl", "line": others + 1}


def test_an_instruction_that_test_records_share_drops_no_other_question(tmp_path):
    tests = [{"instruction": BOILERPLATE, "input": question} for question in (QUESTION, "How tall is a giraffe?")]
    write_jsonl(tmp_path / "test.jsonl", tests)
    asked = [f"{BOILERPLATE}\n\nWhy is the sea salty?", f"{BOILERPLATE}\n\n{QUESTION}", "How tall is a giraffe?"]
    built(tmp_path, {"a": [chat(user(text), assistant("So.")) for text in asked]}, decontaminate="test.jsonl")
    assert lines(tmp_path / "out/train") == {1}


def test_an_instruction_inside_the_test_questions_is_no_part_of_them(tmp_path):
    asked = [f"{BOILERPLATE} {BOILERPLATE[::-1]} {question}" for question in questions(6)]
    write_jsonl(tmp_path / "test.jsonl", [{"question": text} for text in asked[:4]])
    data = [conversation(text) for text in (asked[0], questions(6)[1], *asked[4:])]
    built(tmp_path, {"a": data}, decontaminate="test.jsonl")
    assert lines(tmp_path / "out/train") == {3, 4}


def test_a_test_question_of_few_words_is_found_as_a_whole_message(tmp_path):
    (tmp_path / "test.csv").write_bytes("question,id\nWhat's őz?,1\n".encode("iso8859_2"))
    data = [conversation("Hi", "whats őz"), conversation("What 's őz?"), conversation("What's őz meat like?")]
    built(tmp_path, {"a": data}, decontaminate=[{"path": "test.csv", "encoding": "iso8859_2"}])
    assert lines(tmp_path / "out/train") == {3}


@pytest.mark.parametrize(("greeting", "count"), [("Hi!", 1), ("Good morning, I hope that you are well.", 3)])
def test_the_question_of_a_test_record_is_what_follows_its_greeting(greeting, count, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [conversation(greeting, text, "Thanks") for text in questions(count)])
    data = [conversation(questions(1)[0]), conversation(greeting, QUESTION, "Thanks")]
    built(tmp_path, {"a": data}, decontaminate="test.jsonl")
    assert lines(tmp_path / "out/train") == {2}
