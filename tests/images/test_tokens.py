"""Ids and masks, against the model's own processor."""

import io
import random

import pytest
from PIL import Image

import packer
from packer.errors import PackerError
from packer.model import Role
from tests.support import assistant, call, chat, labels_of, mask_of, result, system, texts_of, tokenized, user
from tests.vision import by_processor, part, picture, processor_of, text

SMALL_TILES = {"size": {"longest_edge": 300}, "max_image_size": {"longest_edge": 64}}  # no multiple, so sizes are odd


def conversations(count):
    rng = random.Random(0)

    def image():
        kind, turn = rng.choice(["PNG", "JPEG", "WEBP", "TIFF"]), rng.choice([1, 1, 3, 5, 6, 8])
        return part(picture(rng.randint(30, 500), rng.randint(30, 500), kind=kind, orientation=turn))

    questions = [
        lambda: [image(), text("What is it?")],
        lambda: [text("Look:\n"), image()],
        lambda: [image()],
        lambda: [image(), image(), text("\nCompare "), image(), text(" too.")],
        lambda: "No picture.",
    ]
    for number in range(count):
        messages = [user(questions[number % 5]()), assistant(f"Answer {number}.")]
        yield messages + [user(rng.choice(questions)()), assistant("More.")] * (number % 3 == 1)


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("smolvlm", SMALL_TILES, 12),
        ("qwen2_vl", {}, 12),
        ("gemma3", {}, 6),
        pytest.param("smolvlm", {}, 12, marks=pytest.mark.exhaustive),
        pytest.param("smolvlm", SMALL_TILES, 100, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_vl", {"min_pixels": 3136, "max_pixels": 20_000}, 50, marks=pytest.mark.exhaustive),
        pytest.param(
            "gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 64}, 20, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_ids_are_the_processors_and_only_answers_have_loss(model_named, name, options, count, tmp_path):
    model, all_messages = model_named(name), list(conversations(count))
    records = [chat(*messages) for messages in all_messages]
    _, samples = tokenized(tmp_path, records, tokenizer=model, max_length=20_000, workers=1, image_options=options)
    decode = processor_of(model).tokenizer.decode
    for messages, sample in zip(all_messages, samples, strict=True):
        assert sample["input_ids"] == by_processor(model, messages, **options)["input_ids"][0].tolist()
        trained = decode([label for label in labels_of(sample) if label >= 0], skip_special_tokens=True)
        assert trained.replace(" ", "") == "".join(it["content"] for it in messages[1::2]).replace(" ", "")
    assert packer.check(tmp_path / "packed", tokens_only=True)["ok"]


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("options", [{"max_pixels": 20_000}, {"size": {"shortest_edge": 3136, "longest_edge": 20_000}}])
def test_an_option_comes_before_the_models_own_setting(qwen, options, tmp_path):
    record = chat(user([part(picture(400, 300))]), assistant("So."))
    _, (sample,) = tokenized(tmp_path, [record], tokenizer=qwen, image_options=options)
    assert sample["image_spans"][0]["tokens"] == 5 * 4  # squares of 28 pixels


def test_an_image_and_its_markup_have_no_loss_even_if_all_else_has(qwen, tmp_path):
    record = chat(system("Look."), user([text("A"), part(picture()), part(picture(90, 60)), text("B")]), assistant("C"))
    _, (sample,) = tokenized(tmp_path, [record], tokenizer=qwen, train_on="all")
    four, six = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (4, 6))
    assert texts_of(sample, False, qwen) == [four + six]
    assert [(span["end"] - span["start"], span["width"]) for span in sample["image_spans"]] == [(6, 64), (8, 90)]
    assert sample["roles"].count(Role.image) == 1


def test_an_image_may_be_a_tools_result(model_named, tmp_path):
    model = model_named("qwen3_vl")
    messages = [user("Show me."), call("screenshot"), result([part(picture())]), assistant("A window.")]
    _, (sample,) = tokenized(tmp_path, [chat(*messages)], tokenizer=model)
    assert sample["input_ids"] == by_processor(model, messages)["input_ids"][0].tolist()
    assert texts_of(sample, True, model)[1] == "A window.<|im_end|>"


@pytest.mark.parametrize("split_turns", [False, True])
def test_truncation_takes_an_image_away_only_with_its_turn(qwen, split_turns, tmp_path):
    turns = [[user([part(picture(200, 200, seed)), text("And?")]), assistant("So.")] for seed in range(3)]
    lengths = [len(by_processor(qwen, sum(turns[:count], []))["input_ids"][0]) for count in (1, 2, 3)]  # noqa: RUF017
    record = chat(*turns[0], *turns[1], *turns[2])
    _, samples = tokenized(tmp_path, [record], tokenizer=qwen, max_length=lengths[2] - 30, split_turns=split_turns)
    assert [len(sample["input_ids"]) for sample in samples] == lengths[1 - split_turns : 2]
    assert [len(sample["image_spans"]) for sample in samples] == [1, 2][1 - split_turns :]
    assert not any(mask_of(samples[-1])[samples[-1]["image_spans"][1]["start"] :][:51])
    with pytest.raises(PackerError, match="nothing_fits"):
        tokenized(tmp_path, [record], tokenizer=qwen, max_length=40)


def test_a_spelled_image_token_stays_text(qwen, tmp_path):
    record = chat(user([text("Is <|image_pad|> this?"), part(picture())]), assistant("No."))
    _, (sample,) = tokenized(tmp_path, [record], tokenizer=qwen)
    assert sample["input_ids"].count(processor_of(qwen).image_token_id) == 4
    with pytest.raises(PackerError, match="2 placeholders for 1 image"):
        tokenized(tmp_path, [record], tokenizer=qwen, special_text="token")


def test_no_pixel_of_a_common_file_is_decoded(qwen, tmp_path, monkeypatch):
    record = chat(user([part(picture(kind=kind)) for kind in ("PNG", "JPEG", "WEBP")]), assistant("Three."))
    for kind in ("PNG", "JPEG", "WEBP"):
        monkeypatch.setattr(type(Image.open(io.BytesIO(picture(kind=kind)))), "load", None)
    assert tokenized(tmp_path, [record], tokenizer=qwen, workers=1)[0]["images"] == 3


def test_what_cannot_show_an_image_refuses(qwen, tmp_path):
    records = [chat(user([part(picture())]), assistant("So."))]
    for options, cause in (
        ({}, "has no processor for images"),
        ({"tokenizer": qwen, "chat_template": "chatml"}, "0 placeholders for 1 image|refuses the record"),
        ({"tokenizer": qwen, "chat_template": "moss"}, "MOSS"),
        ({"tokenizer": qwen, "image_options": {"max_pixel": 5}}, "max_pixel: is unknown"),
    ):
        with pytest.raises(PackerError, match=cause):
            tokenized(tmp_path, records, **options)
