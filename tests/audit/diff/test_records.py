"""Samples are matched by their record, wherever it stands and however many samples it gives."""

import shutil
import tracemalloc

import pytest

import packer
from packer.audit import diff as diff_command
from packer.read import chunks
from tests.audit.diff.support import counts, example_of, made, shown, template
from tests.mix.support import built, chats
from tests.promises.record import RELEASED
from tests.support import assistant, chat, read_jsonl, rollout, user, write_jsonl

A, B, C, D = chats(4)
THREE_TURNS = chat(*A["messages"], *B["messages"], *C["messages"])


def diff_of(folder, old, new, **options):
    return packer.diff(made(folder, "old", old, **options), made(folder, "new", new, **options))


def test_a_record_that_moved_to_another_line_or_file_is_the_same(tmp_path):
    old = made(tmp_path, "old", [A, B, A, C])
    (tmp_path / "elsewhere").mkdir()
    result = packer.diff(old, made(tmp_path / "elsewhere", "new", [C, A, A, B]))
    assert result["alike"] and counts(result) == {"same": 4} and result["matched_by"] == "content"
    assert list(result["sources"]) == [str(tmp_path / "elsewhere/data.jsonl")]


def test_a_label_that_flipped_is_a_change(tmp_path):
    result = diff_of(tmp_path, [A | {"label": True}], [A | {"label": False}], task="kto")
    assert counts(result) == {"added": 1, "removed": 1}


def test_an_edited_record_is_removed_and_added_and_shown_where_its_loss_starts(tmp_path):
    edited = chat(B["messages"][0], assistant("Something else."))
    result = diff_of(tmp_path, [A, B, C, A, A], [A, edited, C | {"score": 1}, A, A, A, D])
    assert counts(result) == {"same": 3, "added": 4, "removed": 2}
    assert [it["old"]["line"] for it in result["examples"] if it["change"] == "removed"] == [2, 3]
    added = example_of(result, "added")
    assert added["old"] is None and "[Something else.<|im_end|>]" in shown(added["new"])[0]


def test_given_ids_with_other_labels_are_a_change(tmp_path):
    ids = list(range(1000, 1200))
    old, new = ({"input_ids": ids, "labels": [-100, *ids[1:end], *[-100] * (200 - end)]} for end in (200, 199))
    assert counts(diff_of(tmp_path, [old, rollout(6)], [rollout(6), new])) == {"same": 1, "added": 1, "removed": 1}


def test_a_record_that_an_edit_broke_is_counted_under_its_reason(tmp_path):
    broken = chat({"role": "wizard", "content": "Hi"}, assistant("Ho"))
    result = diff_of(tmp_path, [A, B], [A, broken], skip_invalid=True)
    assert result["removed"] == 1 and result["rejected_by_reason"] == {"unknown_role": {"old": 0, "new": 1}}
    assert diff_of(tmp_path, [A, B, broken], [A, broken], skip_invalid=True)["rejected_by_reason"] == {}


def test_split_turns_keeps_the_last_sample_with_another_mask_and_adds_the_others(tmp_path):
    result = packer.diff(made(tmp_path, "old", [THREE_TURNS]), made(tmp_path, "new", [THREE_TURNS], split_turns=True))
    assert counts(result) == {"added": 2, "mask_changed": 1}


def test_each_turn_is_compared_with_the_same_turn(tmp_path):
    old = made(tmp_path, "old", [THREE_TURNS], template())
    new = made(tmp_path, "new", [THREE_TURNS], template(start="Hi.\n"), split_turns=True)
    assert example_of(packer.diff(old, new), "ids_changed")["new"]["sample"] == 2


def test_swapping_chosen_and_rejected_changes_both_samples(tmp_path):
    records = [{"q": "A metal?", "a": "Zinc.", "b": "Wood."}]
    old = made(tmp_path, "old", records, task="dpo", columns={"prompt": "q", "chosen": "a", "rejected": "b"})
    new = made(tmp_path, "new", records, task="dpo", columns={"prompt": "q", "chosen": "b", "rejected": "a"})
    assert packer.diff(old, old)["alike"] and counts(packer.diff(old, new)) == {"ids_changed": 2}


def test_a_label_that_is_read_from_another_field_is_a_change(tmp_path):
    records = [{"prompt": "A metal?", "completion": "Zinc.", "x": True, "y": False}]
    columns = {"prompt": "prompt", "completion": "completion"}
    old, new = (made(tmp_path, name, records, task="kto", columns=columns | {"label": name}) for name in "xy")
    result = packer.diff(old, new)
    assert counts(result) == {"added": 1, "removed": 1}


def build(folder, name, sources, **keys):
    built(folder / name, sources, **keys)
    return folder / name / "out"


def test_builds_are_compared_by_source_with_their_repeats_and_drops(tmp_path):
    old = build(tmp_path, "old", {"a": [A, B], "b": {"data": [A, C], "repeat": 3}})
    new = build(tmp_path, "new", {"a": [A, B], "b": {"data": [A, C], "repeat": 2}}, drop=["duplicate"])
    result = packer.diff(old, new)
    assert {name: counts(its) for name, its in result["sources"].items()} == {
        "a": {"same": 2},
        "b": {"same": 2, "removed": 4},
    }
    assert result["rejected_by_reason"] == {"duplicate": {"old": 0, "new": 1}}
    assert [tuple(difference.values()) for difference in result["differences"]] == [
        ("sources.b.repeat", 3, 2),
        ("drop", None, ["duplicate"]),
    ]


def test_a_record_that_is_now_held_out_is_seen_to_move(tmp_path):
    records = chats(20)
    old, new = build(tmp_path, "old", {"a": records}), build(tmp_path, "new", {"a": records}, validation=0.3)
    held_out = packer.stats(new / "validation")["samples"]
    result = packer.diff(old, new)
    assert counts(result) == {"same": 20 - held_out, "added": held_out, "removed": held_out}
    example = example_of(result, "added")["new"]
    assert (example["source"], example["part"], example["sample"]) == ("a.jsonl", "validation", 0)
    assert counts(packer.diff(old / "train", new / "train")) == {"same": 20 - held_out, "removed": held_out}
    assert packer.diff(made(tmp_path, "plain", records), old)["alike"]


def test_format_1_is_matched_by_file_and_line(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    assert packer.diff("moss", "moss")["alike"]
    packer.tokenize("tools.jsonl", out="again", tokenizer="tiny", max_length=400, split_turns=False)
    result = packer.diff("tools", "again")
    assert result["alike"] and result["matched_by"] == "line" and not result["differences"]

    lines = (RELEASED / "tools.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "released/tools.jsonl").write_text("".join([lines[1], lines[0], *lines[2:-1], "{\n"]))
    packer.tokenize("tools.jsonl", out="moved", tokenizer="tiny", max_length=400, skip_invalid=True)
    assert read_jsonl(tmp_path / "released/moved/rejected.jsonl")[0]["line"] == 10
    for result, change in ((packer.diff("tools", "moved"), "removed"), (packer.diff("moved", "tools"), "added")):
        assert (result["same"], result["ids_changed"], result[change], result["added"] + result["removed"]) == (
            7,
            2,
            1,
            1,
        )
        assert list(result["rejected_by_reason"]) == ["malformed"]


def test_many_shuffled_files_in_several_processes_give_the_same_result(tmp_path, monkeypatch):
    paths = [write_jsonl(tmp_path / f"{number}.jsonl", [record]) for number, record in enumerate(chats(60))]
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    packer.tokenize(paths, out=tmp_path / "old", workers=1)
    packer.tokenize(paths[1::2] + paths[::2], out=tmp_path / "new", system="Hi.", workers=1)
    assert len(list((tmp_path / "new/tokens").glob("*.arrow"))) > 16
    alone = packer.diff(tmp_path / "old", tmp_path / "new")
    assert counts(alone) == {"ids_changed": 60}
    monkeypatch.setattr(diff_command, "TOKENS_WORTH_A_POOL", 0)
    assert packer.diff(tmp_path / "old", tmp_path / "new", workers=2) == alone


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)

    def peak(count):
        records = [chat(user(f"Question {number}"), assistant("word " * 20_000)) for number in range(count)]
        old, new = (made(tmp_path, name, records, system=name, max_length=10**5) for name in ("old", "new"))
        tracemalloc.start()
        assert packer.diff(old, new)["ids_changed"] == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(80) < 1.2 * peak(20)


@pytest.mark.parametrize("file", ["tokens/00000000.arrow", "tokenizer/pieces.arrow"])
def test_a_damaged_folder_is_an_error_and_no_difference(file, tmp_path):
    old = made(tmp_path, "old", [rollout(8)])
    new = shutil.copytree(old, tmp_path / "new")
    with (new / file).open("ab") as damaged:
        damaged.write(b"x")
    with pytest.raises(packer.PackerError, match="checksum differs"):
        packer.diff(old, new)
