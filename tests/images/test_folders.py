"""What the other commands make of images."""

import subprocess
import sys

import pytest
import yaml

import packer
from packer.errors import PackerError
from packer.read import chunks
from packer.store import images
from packer.store.tokens import TokensFolder
from packer.tokenizing import join
from tests.support import SAMPLES, assistant, chat, cli, read_samples, read_shards, tokenized, user, write_jsonl
from tests.vision import inline, picture

WORDS = "It shows a few blocks of colour, which lie side by side in four rows of four, and nothing else at all."


def about(image, question="What does this picture show?"):
    return chat(user(f"<image>{question}"), assistant(WORDS), image=image)


def keys_of(out):
    return {span["key"] for sample in read_samples(out) for span in sample.get("image_spans") or ()}


def test_chunks_with_and_without_images_join_and_each_image_is_stored_once(qwen, tmp_path, monkeypatch):
    for module, name, value in ((chunks, "CHUNK_BYTES", 1), (join, "FILE_SHARE", 9), (images, "FILE_BYTES", 400)):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(images, "BATCH_BYTES", 1)
    records = [about(inline(picture(seed=n % 5))) if n % 2 else chat(user("Hi"), assistant("Ho")) for n in range(16)]
    data = [write_jsonl(tmp_path / f"{number}.jsonl", [record]) for number, record in enumerate(records)]
    packer.tokenize(data, out=(out := tmp_path / "out"), tokenizer=qwen, workers=1)
    tokens = TokensFolder(out)
    assert 1 < len(tokens.files) < 16 and len(tokens.image_files) > 1
    assert sum(file["images"] for file in tokens.image_files) == 5
    packer.balance(out, dp=2, batch_size=4)
    assert packer.check(out, max_idle=100, max_spread=999)["ok"]
    for to in ("trl", "datasets", "jsonl", "megatron"):
        with pytest.raises(PackerError, match="would hold no pixels"):
            packer.export(out, to=to, out=tmp_path / "export.parquet")
    path = tokens.path / tokens.image_files[0]["name"]
    path.write_bytes(path.read_bytes().replace(b"IDAT", b"IDAD"))
    assert [failure["rule"] for failure in packer.check(out)["failures"]] == ["checksum"]


@pytest.mark.parametrize("caps", [{"batch_size": 4}, {"batch_size": 4, "max_tokens": 400, "cost": "flops"}])
def test_balance_counts_the_vision_encoders_work(qwen, caps, tmp_path):
    """By their lengths, an image would stand beside the long texts. But it costs three times its tokens."""
    texts = [chat(user("so " * count), assistant("Yes.")) for count in (100, 100, 100, 1, 1, 1, 1)]
    _, samples = tokenized(
        tmp_path, [chat(user("<image>"), assistant("Yes."), image=inline(picture(280, 280))), *texts], tokenizer=qwen
    )
    assert samples[0]["image_spans"][0]["work"] == 400 // 2  # patches, in an encoder of half the layers
    result = packer.balance(tmp_path / "packed", dp=2, **caps)
    by_rank = [{sample for row in shard for sample in row["sample_ids"]} for shard in read_shards(tmp_path / "packed")]
    assert {1, 2, 3} <= next(its for its in by_rank if 0 not in its)
    assert result["image_work"] == 200
    checked = packer.check(tmp_path / "packed", max_idle=100)
    assert checked["ok"] and checked["idle_percent"] == result["idle_percent"]


def test_a_failed_run_is_resumed_but_not_where_an_image_changed(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    data = [write_jsonl(tmp_path / f"{name}.jsonl", [about(f"{name}.png")]) for name in "abc"]
    for seed, name in enumerate("ab"):
        (tmp_path / f"{name}.png").write_bytes(picture(seed=seed))
    with pytest.raises(PackerError, match=r"c\.png"):
        packer.tokenize(data, out=tmp_path / "out", tokenizer=qwen, workers=1)
    for seed, name in enumerate("bc", 2):
        (tmp_path / f"{name}.png").write_bytes(picture(seed=seed))
    assert packer.tokenize(data, out=tmp_path / "out", tokenizer=qwen, workers=1)["chunks_reused"] == 1
    packer.tokenize(data, out=tmp_path / "anew", tokenizer=qwen, workers=1)
    assert TokensFolder(tmp_path / "out").manifest == TokensFolder(tmp_path / "anew").manifest


def test_only_the_same_text_with_the_same_images_is_a_duplicate(qwen, tmp_path):
    records = [about(inline(picture(seed=seed))) for seed in (*range(10), 0)]
    records.append(about(inline(picture(seed=1)), "And what does this picture show?"))
    tokenized(tmp_path, records, tokenizer=qwen)
    found = packer.stats(tmp_path / "packed", near_duplicates=True)["findings"]
    assert (found["duplicate"]["examples"], found["near_duplicate"]["examples"]) == ([10], [10, 11])


def test_a_build_holds_out_whole_images_and_sees_a_changed_file(qwen, tmp_path):
    (tmp_path / "pictures").mkdir()
    for seed in range(30):
        (tmp_path / "pictures" / f"{seed}.png").write_bytes(picture(seed=seed))
    write_jsonl(tmp_path / "a.jsonl", [about(f"{n}.png", ask) for n in range(30) for ask in ("What is it?", "Why so?")])
    write_jsonl(tmp_path / "b.jsonl", [about(inline(picture(seed=seed))) for seed in range(25, 35)])
    write_jsonl(tmp_path / "c.jsonl", [chat(user(f"What is {n}?"), assistant("A number.")) for n in range(9)])
    sources = {name: {"path": f"{name}.jsonl"} for name in "cab"}
    sources["a"] |= {"image_folder": "pictures", "weight": 2}
    recipe = {"tokenizer": qwen, "sources": sources, "validation": 0.3, "drop": ["duplicate"], "balance": {"dp": 1}}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    old, new = tmp_path / "old", tmp_path / "new"
    assert packer.build(path, out=old)["ok"] and packer.build(path, out=new)["ok"]
    train, validation = keys_of(old / "train"), keys_of(old / "validation")
    assert len(train | validation) == 35 and validation and not train & validation
    assert sum(file["images"] for file in TokensFolder(old / "train").image_files) == len(train)

    (tmp_path / "pictures" / "0.png").write_bytes(picture(seed=99))
    assert [packer.build(path, out=new)["sources"][name]["reused"] for name in "ab"] == [False, True]
    changes = packer.diff(old, new)
    assert changes["ids_changed"] + changes["added"] == 2


def test_inspect_shows_a_line_and_the_report_a_thumbnail(qwen, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(90, 60))
    tokenized(tmp_path, [about("a.png")], tokenizer=qwen)
    line = f" masked | [image {keys_of(tmp_path / 'packed').pop()[:8]}, 90 x 60, 8 tokens]"
    assert line in cli("inspect", tmp_path / "packed").stdout.splitlines()
    assert line in cli("inspect", tmp_path / "data.jsonl", "--tokenizer", qwen).stdout.splitlines()
    packer.report(tmp_path / "packed", out=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('<img src="data:image/jpeg;base64,') == 1


def test_a_run_on_text_imports_neither_pillow_nor_transformers(qwen, tmp_path):
    packer.tokenize(SAMPLES / "chat.jsonl", out=tmp_path, tokenizer=qwen)
    code = f"packer.tokenize({str(SAMPLES / 'chat.jsonl')!r}, out={str(tmp_path)!r}, tokenizer={qwen!r}, workers=1)"
    code = f"import sys, packer; {code}; assert not {{'PIL', 'transformers'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
