"""Words, their grams, and test questions."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packer.audit.find.texts import words_of
from packer.mix import contamination
from packer.mix.contamination import TestQuestions
from tests.audit.find.support import grams, holds, own_grams, words

TEXTS = st.lists(st.text("abAB1 éÉßяЯ中文かカー，。!'_-\n\0😀’", max_size=30), max_size=6)
SENTENCES = st.lists(st.sampled_from(["a", "B", "b,", "中"]), max_size=14).map(" ".join)


def hashes(*texts):
    return [each.tolist() for each in words_of([text.encode() for text in texts]).by_owner(len(texts))]


@given(TEXTS)
def test_hashes_are_equal_just_where_folded_words_are(texts):
    pairs = {
        pair for text, found in zip(texts, hashes(*texts), strict=True) for pair in zip(words(text), found, strict=True)
    }
    assert len(pairs) == len({word for word, _ in pairs}) == len({found for _, found in pairs})


@given(st.lists(SENTENCES, max_size=5), st.integers(1, 8))
def test_no_gram_runs_from_one_text_into_the_next(texts, size):
    found = words_of([text.encode() for text in texts]).grams(size)
    expected = [grams(text, size) for text in texts]
    assert [len(set(each.tolist())) for each in found.by_owner(len(texts))] == list(map(len, expected))
    assert len(set(found.hashes.tolist())) == len(set().union(*expected))


def test_markup_and_the_width_of_letters_make_no_difference():
    plain, *others = hashes("gpt 4 is here", "ＧＰＴ－４ is here<eoh>", "<think>GPT-4\u3000is</think> here<|im_end|>")
    assert others == [plain, plain]


def test_a_word_has_the_same_hash_on_every_machine():
    assert hashes("Packer 包") == [[5291592007758789584, 2586536349840506297]]


def held(questions, texts):
    index = pickle.loads(pickle.dumps(TestQuestions(questions)))
    return index.held_by(words_of([text.encode() for text in texts]), np.arange(len(texts)), len(texts)).tolist()


@given(st.lists(SENTENCES | SENTENCES.map("c d e f g h i j k {}".format), max_size=6), st.data())
def test_a_text_holds_a_question_just_when_the_rule_says_so(questions, data):
    parts = SENTENCES | st.sampled_from([question[cut:] for question in [*questions, ""] for cut in (0, 2, 6, 18)])
    texts = data.draw(st.lists(st.lists(parts, max_size=3).map(" ".join), max_size=5))
    own = [own_grams(question, questions) for question in questions]
    for text, found in zip(texts, held(questions, texts), strict=True):
        assert found in ([place for place, its in enumerate(own) if holds(text, its)] or [-1])


def test_exactly_half_of_a_question_is_not_enough():
    assert held(["a b c d e f g h i j k"], ["a b c d e f g h i", "a b c d e f g h i j"]) == [-1, 0]  # of four 8-grams


INSTRUCTION = " ".join("abcdefghijklmnopqrst")
TEMPLATES = {
    "numbers": lambda n: f"{INSTRUCTION} What is {n} times {n + 7}?",
    "slots far apart": lambda n: f"Take {n % 20} {INSTRUCTION} and {n // 20 + n % 20} {INSTRUCTION[::-1]}",
    "few kinds of word": lambda n: f"{INSTRUCTION} {' '.join(f'{n * 37 % 512:09b}' * 2)}",
}


@pytest.fixture
def compared(monkeypatch):
    counts, ranges_of = [], contamination.ranges_of
    monkeypatch.setattr(contamination, "ranges_of", lambda *its: counts.append(its[1].sum()) or ranges_of(*its))
    return counts


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_shared_template_neither_matches_nor_has_a_text_compared_with_many_questions(name, compared):
    asked = list(map(TEMPLATES[name], range(400)))
    assert held(asked[:200], asked) == [*range(200), *[-1] * 200]
    assert sum(compared) <= 400 * 20


def test_questions_that_differ_only_in_symbols_are_compared_as_one(compared):
    asked = [f"{INSTRUCTION} {'(' * number}" for number in range(200)]
    assert held(asked, asked) == [0] * 200 and sum(compared) <= 200 * 2


def test_a_templated_question_is_found_without_its_instruction():
    asked = [f"What is the remainder when {1000 + number} is divided by {number % 7}?" for number in range(40)]
    assert held([f"{INSTRUCTION} {text}" for text in asked[:20]], asked) == [*range(20), *[-1] * 20]
