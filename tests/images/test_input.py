"""The layouts, and bad input."""

import base64
import io
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

import packer
from packer.errors import PackerError
from packer.images import files
from tests.support import assistant, chat, read_jsonl, read_samples, tokenized, user, write_jsonl
from tests.vision import inline, part, picture, processor_of, text

CAT = picture()
ENCODED = base64.b64encode(CAT).decode()
ANSWER = assistant("A cat.")


def about(image, **more):
    return chat(user("<image>What?"), ANSWER, image=image, **more)


def with_part(image):
    return chat(user([image, text("What?")]), ANSWER)


def saved(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_every_layout_gives_the_same_sample(qwen, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    gemini = [{"inlineData": {"mimeType": "image/png", "data": ENCODED}}, {"text": "What?"}]
    records = [
        with_part({"type": "image"}) | {"images": ["cat.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat."}],
            "image": "cat.png",
        },
        {"instruction": "<image>What?", "output": "A cat.", "images": [str(tmp_path / "cat.png")]},
        {"prompt": [user([{"type": "image"}, text("What?")])], "completion": [ANSWER], "images": [inline(CAT)]},
        about({"bytes": None, "path": "cat.png"}),
        with_part({"type": "image_url", "image_url": {"url": inline(CAT), "detail": "low"}}),
        with_part({"type": "input_image", "image_url": inline(CAT)}),
        with_part({"type": "image", "image": f"file://{tmp_path}/cat.png"}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}),
        with_part({"image": {"format": "png", "source": {"bytes": ENCODED}}}),
        {"contents": [{"parts": gemini}, {"role": "model", "parts": [{"text": "A cat."}]}]},
    ]
    summary, samples = tokenized(tmp_path, records, tokenizer=qwen)
    assert [(it["input_ids"], it["image_spans"]) for it in samples] == [
        (samples[0]["input_ids"], samples[0]["image_spans"])
    ] * len(records)
    assert not summary["unread_keys"]
    (stored,) = (tmp_path / "packed" / "tokens").glob("images-*")
    assert stored.read_bytes().count(CAT) == 1


def test_the_image_columns_of_datasets_and_cells_of_csv(qwen, tmp_path):
    import datasets

    _, (expected,) = tokenized(tmp_path, [about(inline(CAT))], tokenizer=qwen)
    (tmp_path / "cat.png").write_bytes(CAT)
    row, image = {"prompt": ["<image>What?"], "completion": ["A cat."]}, {"bytes": CAT, "path": "gone.png"}
    datasets.Dataset.from_dict(row | {"image": [image]}).cast_column("image", datasets.Image()).to_parquet(
        tmp_path / "a.parquet"
    )
    listed = datasets.Dataset.from_dict(row | {"images": [[image]]})
    listed.cast_column("images", datasets.Sequence(datasets.Image())).save_to_disk(tmp_path / "b")
    (tmp_path / "c.csv").write_text("prompt,completion,images\n<image>What?,A cat.,['cat.png']\n")
    packer.tokenize([tmp_path / name for name in ("a.parquet", "b", "c.csv")], out=tmp_path / "out", tokenizer=qwen)
    assert [it["image_spans"] for it in read_samples(tmp_path / "out")] == [expected["image_spans"]] * 3


def test_records_in_memory_hold_pillow_images_and_have_no_folder(qwen, tmp_path):
    images = [Image.open(io.BytesIO(picture(kind="JPEG", orientation=6))), Image.new("CMYK", (60, 70), (9, 0, 0, 0))]
    records = [about(images[0]), with_part({"type": "image", "image": images[1]})]
    options = {"out": tmp_path / "out", "tokenizer": qwen, "workers": 1}
    packer.tokenize(records, **options)
    spans = [it["image_spans"][0] for it in read_samples(tmp_path / "out")]
    assert [(it["width"], it["height"]) for it in spans] == [(48, 64), (60, 70)]
    (tmp_path / "cat.png").write_bytes(CAT)
    with pytest.raises(PackerError, match=r"(?s)the data has no folder.*--image-folder"):
        packer.tokenize([about("cat.png")], **options)
    assert packer.tokenize([about("cat.png")], image_folder=str(tmp_path), **options)["images"] == 1


@pytest.mark.parametrize(("mode", "ink"), [("RGBA", (0, 0, 0, 255)), ("LA", (0, 255)), ("P", 1)])
def test_what_is_transparent_is_white(mode, ink):
    drawing = Image.new(mode, (2, 1))
    drawing.putpixel((1, 0), ink)
    if mode == "P":
        drawing.putpalette([9, 9, 9, 0, 0, 0])
        drawing.info["transparency"] = 0
    assert list(files.decoded(saved(drawing)).tobytes()) == [255, 255, 255, 0, 0, 0]


def test_both_sides_of_a_pair_have_the_image(qwen, tmp_path):
    question, wrong = user("<image>What?"), assistant("A dog.")
    records = [
        {"prompt": [question], "chosen": [ANSWER], "rejected": [wrong]},
        {"chosen": [question, ANSWER], "rejected": [question, wrong]},
        {"chosen": chat(question, ANSWER), "rejected": chat(question, wrong)},
        {"prompt": [user([{"type": "image", "index": 0}, text("What?")])], "chosen": [ANSWER], "rejected": [wrong]},
        chat(question, ANSWER, rejected_response="A dog."),
    ]
    records = [record | {"images": [inline(CAT)]} for record in records]
    other = inline(picture(seed=1))
    records.append(records[-1] | {"rejected_images": [other]})
    records.append({"chosen": about(inline(CAT)), "rejected": chat(question, wrong, image=other)})
    summary, samples = tokenized(tmp_path, records, tokenizer=qwen, task="dpo", skip_invalid=True)
    assert [len(sample["image_spans"]) for sample in samples] == [1] * 10
    assert summary["rejected_by_reason"] == {"malformed": 1, "not_text": 1}


def test_a_bad_image_makes_its_record_invalid(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PIXELS", 100_000)
    (folder := tmp_path / "data").mkdir()
    (tmp_path / "outside.png").write_bytes(CAT)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    image_id = processor_of(qwen).image_token_id
    cut = [picture(200, 200, kind=kind, orientation=turn) for kind in files.FORMATS for turn in (1, 6)]
    faults = [
        (about("missing.png"), "is not in"),
        (about("../outside.png"), "lies outside"),
        (about(str(tmp_path / "outside.png")), "lies outside"),
        (about("link.png"), "lies outside"),
        (about("a\0b"), "cannot be read"),
        (about("data:image/png;base64,a"), "cannot be read"),
        (about(inline(b"<svg/>")), "is none of"),
        (about(inline(picture(400, 300))), "more than 100,000 pixels"),
        (about(inline(picture(900, 2))), "the processor refuses"),
        (about(inline(saved(Image.new("I;16", (60, 60), 9000)))), "more than 8 bits"),
        (about(inline(saved(Image.new("F", (60, 60), 0.5), "TIFF"))), "more than 8 bits"),
        (about(5), "gives no image"),
        *((about(inline(data[: len(data) * 9 // 10])), "is damaged") for data in cut),
        (about([inline(CAT)] * 2), "2 images, but the messages have 1 placeholder"),
        (chat(user("What?"), ANSWER, image=inline(CAT)), "1 image, but the messages have 0 placeholders"),
        (about([]), "has no image"),
        (with_part({"type": "image", "index": 1}) | {"images": [inline(CAT)]}, "has the index 1"),
        (about(inline(CAT), images=[inline(CAT)]), "has both"),
        (with_part({"type": "image"}), "has no image"),
        (chat(user("Draw."), assistant([part(CAT)])), "is an answer"),
        ({"text": "A cat.", "image": inline(CAT)}, "only beside a whole conversation"),
        ({"input_ids": [1, 2], "labels": [1, 2], "images": [inline(CAT)]}, "only beside a whole conversation"),
        ({"input_ids": [1, image_id, 2], "labels": [1, -100, 2]}, "where no image stands"),
        (about(inline(CAT), videos=["a.mp4"]), "holds a video"),
        (with_part({"type": "input_audio", "input_audio": {}}), "holds an audio"),
    ]
    records = [about(inline(CAT)), *(record for record, _ in faults)]
    assert tokenized(folder, records, tokenizer=qwen, skip_invalid=True, workers=1)[0]["kept"] == 1
    for entry, (_, cause) in zip(read_jsonl(folder / "packed" / "rejected.jsonl"), faults, strict=True):
        assert cause in entry["detail"]
    with pytest.raises(PackerError, match=r"(?s)data.jsonl:2: the image 'missing.png'.*--image-folder"):
        tokenized(folder, records, tokenizer=qwen)
    assert tokenized(folder, [about("outside.png")], tokenizer=qwen, image_folder=str(tmp_path))[0]["kept"] == 1


def test_a_url_is_fetched_only_if_asked(qwen, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        records = [about(f"http://127.0.0.1:{server.server_port}/{name}.png") for name in ("cat", "gone")]
        data, options = write_jsonl(tmp_path / "data.jsonl", records), {"out": tmp_path / "out", "tokenizer": qwen}
        with pytest.raises(PackerError, match="Pass --fetch-images"):
            packer.tokenize(data, **options)
        assert not requests
        summary = packer.tokenize(data, fetch_images=True, skip_invalid=True, **options)
        server.shutdown()
    assert (summary["images"], summary["rejected_by_reason"]) == (1, {"bad_image": 1})
