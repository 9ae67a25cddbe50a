"""The exports with one sample a line. tests/peers runs `--to datasets` in its trainers."""

import datasets
import pytest

import packer
from packer import PackerError
from packer.store.manifest import write_manifest
from tests.plan.test_long_runs import follow
from tests.support import contents, labels_of, read_jsonl, read_samples, rollout, tokenized


def exported(folder, keep=("topic",), count=9):
    tokenized(folder, [rollout(4 + n, topic=f"t{n}") for n in range(count)], keep=list(keep))
    return packer.export(folder / "packed", to="datasets", out=folder / "d")


def trainers_path(result):
    path = result["settings"]["LLaMA-Factory"]["tokenized_path"]
    assert result["settings"]["axolotl"]["datasets"] == [{"path": path, "type": None}]
    return path


def test_the_settings_name_a_copy_without_the_kept_fields_and_the_folder_keeps_them(tmp_path):
    result = exported(tmp_path)
    plain = [
        {
            "input_ids": sample["input_ids"],
            "attention_mask": [1] * len(sample["input_ids"]),
            "labels": labels_of(sample),
        }
        for sample in read_samples(tmp_path / "packed")
    ]
    assert list(datasets.load_from_disk(trainers_path(result))) == plain
    assert list(datasets.load_from_disk(tmp_path / "d")) == [row | {"topic": f"t{n}"} for n, row in enumerate(plain)]
    assert "a copy without topic" in result["advice"][-1]


def test_a_new_export_replaces_the_copy_or_removes_it(tmp_path):
    exported(tmp_path)
    assert len(datasets.load_from_disk(trainers_path(exported(tmp_path, count=5)))) == 5
    assert trainers_path(exported(tmp_path, keep=())) == str(tmp_path / "d")
    assert not (tmp_path / "d/without-kept").exists()


@pytest.mark.parametrize("keep", [["topic"], []])
def test_a_users_file_in_the_copy_stays_where_it_is(keep, tmp_path):
    exported(tmp_path)
    (tmp_path / "d/without-kept/notes.txt").write_text("mine")
    for next_keep in (keep, ["topic"]):
        assert len(datasets.load_from_disk(trainers_path(exported(tmp_path, next_keep, count=5)))) == 5
        assert (tmp_path / "d/without-kept/notes.txt").read_text() == "mine"


def test_a_changed_copy_is_not_replaced(tmp_path):
    exported(tmp_path)
    (tmp_path / "d/without-kept/state.json").write_text("mine")
    with pytest.raises(PackerError, match=r"without-kept/state\.json: is in the way"):
        exported(tmp_path)


def test_a_link_in_place_of_the_copy_is_not_followed(tmp_path):
    exported(tmp_path)
    (tmp_path / "d/without-kept").rename(tmp_path / "moved")
    (tmp_path / "d/without-kept").symlink_to(tmp_path / "moved")
    before = contents(tmp_path / "moved")
    with pytest.raises(PackerError, match="without-kept: is a link"):
        exported(tmp_path, count=5)
    assert contents(tmp_path / "moved") == before


@pytest.mark.parametrize("name", ["without-kept/../../data.jsonl", "without-kept/.."])
def test_a_manifest_leads_into_no_other_folder(name, tmp_path):
    (tmp_path / "d").mkdir()
    write_manifest(tmp_path / "d", "export", {"files": [{"name": name, "checksum": "0"}]})
    with pytest.raises(PackerError, match="is in the way"):
        exported(tmp_path)


@pytest.fixture
def out(tmp_path):
    tokenized(tmp_path, [rollout(4 + n * 5 % 23) for n in range(24)])
    return tmp_path / "packed"


def lines_and_advice(out):
    """The lines of all ranks, in the order of their steps."""
    result = packer.export(out, to="jsonl", out=out.parent / "lines")
    lines = [line for path in sorted((out.parent / "lines").glob("*.jsonl")) for line in read_jsonl(path)]
    assert result["rows"] == len(lines)
    return sorted(lines, key=lambda line: line["step"]), " ".join(result["advice"])


def test_a_padded_line_marks_its_padding(out):
    packer.balance(out, dp=2, batch_size=4, pad_to=8)
    (lines, _), samples = lines_and_advice(out), read_samples(out)
    assert sorted(line["sample_id"] for line in lines) == list(range(24))
    for line in lines:
        sample = samples[line["sample_id"]]
        length = len(sample["input_ids"])
        padding = -length % 8
        assert line["input_ids"][:length] == sample["input_ids"] and len(line["input_ids"]) == length + padding
        assert line["labels"] == labels_of(sample) + [-100] * padding
        assert line["attention_mask"] == [1] * length + [0] * padding


def test_jsonl_holds_each_epoch_and_says_how_many(out):
    packer.balance(out, dp=2, batch_size=4, epochs=3)
    lines, advice = lines_and_advice(out)
    assert "in one pass" in advice and "holds 3 epochs" in advice
    for epoch in range(3):
        assert sorted(line["sample_id"] for line in lines if line["step"] // 3 == epoch) == list(range(24))


def test_jsonl_from_a_step_holds_just_the_rest_under_its_own_steps(out):
    packer.balance(out, dp=2, batch_size=4, epochs=2)
    trained = [line for line in lines_and_advice(out)[0] if line["step"] < 2]
    packer.balance(out, dp=1, batch_size=8, epochs=2, from_step=2)
    rest, advice = lines_and_advice(out)
    assert rest[0]["step"] == 2 and "starts at step 2" in advice
    assert sorted(line["sample_id"] for line in trained + rest) == sorted([*range(24)] * 2)


def test_datasets_is_the_same_under_any_plan_but_cannot_resume_one(out):
    def exported():
        packer.export(out, to="datasets", out=out.parent / "d")
        return contents(out.parent / "d")

    before = exported()
    packer.balance(out, dp=2, batch_size=4, pad_to=8, epochs=2)
    assert exported() == before
    packer.balance(out, dp=2, from_step=1)
    with pytest.raises(PackerError, match="would give the trained samples again") as raised:
        exported()
    assert follow(str(raised.value)) == 1 and exported() == before
    tokenized(out.parent, [rollout(5)])  # the shards are stale now
    assert exported() != before


def test_no_file_names_a_type_so_that_any_version_of_datasets_opens_the_folder(tmp_path):
    """datasets 4 renamed the type of a list, and earlier versions refuse the new name."""
    exported(tmp_path)
    assert not [name for name, data in contents(tmp_path / "d").items() if b'"_type"' in data]


def test_axolotl_gets_a_cache_of_its_own_for_other_samples(tmp_path):
    caches = [exported(tmp_path, count=count)["settings"]["axolotl"]["dataset_prepared_path"] for count in (9, 9, 5)]
    assert caches[0] == caches[1] != caches[2]
