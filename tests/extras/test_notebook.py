"""The data of `datasets` and pandas, and the training of docs/recipes.md."""

import shutil

import datasets
import pandas as pd
import pytest
import yaml

import packer
from packer.options import DEFAULT_TOKENIZER
from tests.extras.planned_ranks import TINY, new_model
from tests.mix.support import chats
from tests.mix.test_in_memory import nameless
from tests.pages import blocks_to_run
from tests.real_tokenizers import TEMPLATES
from tests.support import ROOT, SAMPLES, assistant, call, chat, result, tokenized, user

QWEN = {"chat_template": TEMPLATES / "qwen2_5.jinja", "add_tokens": True}
RECORDS = [
    chat(user("Add?"), call("add", a="1", b="2"), result("3"), assistant("三")),
    chat(user("Where?"), call("find", city="Oslo"), result("Here"), assistant("There."), score=0.5),
    *chats(3),
]


def as_dataset(records):
    return datasets.Dataset.from_list(records[::-1]).select(reversed(range(len(records))))


HOLDERS = {
    "selected": as_dataset,
    "formatted": lambda records: as_dataset(records).with_format("numpy"),
    "streamed": lambda records: as_dataset(records).to_iterable_dataset(),
    "transformed": lambda records: datasets.Dataset.from_dict({"n": range(len(records))}).with_transform(
        lambda batch: {"messages": [records[n]["messages"] for n in batch["n"]]}
    ),
    "frame": lambda records: pd.DataFrame(records, index=range(9, 4, -1)).assign(day=pd.NaT, n=pd.NA),
    "frame of arrays": lambda records: as_dataset(records).to_pandas(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_table_gives_the_ids_masks_and_numbers_of_its_file(holder, tmp_path):
    tokenized(tmp_path, RECORDS, **QWEN)
    packer.tokenize(HOLDERS[holder](RECORDS), out=tmp_path / "held", **QWEN)
    found, expected = (
        [sample | {"record_hash": 0} for sample in nameless(tmp_path / name)] for name in ("held", "packed")
    )
    assert found == expected


def test_a_data_set_with_splits_is_told_to_pick_one(tmp_path):
    with pytest.raises(packer.PackerError, match=r'data\["train"\]'):
        packer.tokenize(datasets.DatasetDict(train=as_dataset(RECORDS)), out=tmp_path)


def test_the_guide_trains_with_a_loss_for_each_source_and_goes_on_with_other_shares(tmp_path, monkeypatch):
    """With a tiny model and its tokenizer."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLES, "sample_data")
    files = {name: text for _, name, text in blocks_to_run((ROOT / "docs" / "recipes.md").read_text())}
    new_model("SFTTrainer").save_pretrained("tiny")
    script = files["train.py"].replace(DEFAULT_TOKENIZER, "tiny").replace('"run",', '"run", use_cpu=True, bf16=False,')
    recipe = yaml.safe_load(files["recipe.yaml"]) | {"tokenizer": TINY}

    def logged(script):
        assert packer.build(recipe, out="mixture")["ok"]
        exec(script, names := {})
        return names["trainer"].state.log_history

    keys = {key for log in logged(script) for key in log}
    assert {f"{kind}/{name}" for kind in ("loss", "eval_loss") for name in ("chat", "moss", "best")} <= keys

    recipe["phases"] = [{"tokens": "35k", "shares": {"moss": 1}}]
    recipe["balance"]["from_step"] = 20
    resumed = logged(script.replace("train()", 'train(resume_from_checkpoint="run/checkpoint-20")'))
    assert {key for log in resumed if log["step"] > 20 for key in log if key.startswith("loss/")} == {"loss/moss"}


def test_the_readme_goes_from_a_recipe_to_a_training_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLES, "sample_data")
    files = {name: text for _, name, text in blocks_to_run((ROOT / "README.md").read_text())}
    new_model("SFTTrainer").save_pretrained("tiny")
    assert packer.build(yaml.safe_load(files["recipe.yaml"]) | {"tokenizer": TINY}, out="mixture")["ok"]
    exec(files["train.py"].replace(DEFAULT_TOKENIZER, "tiny"), {})
    assert (tmp_path / "run" / "checkpoint-1" / "model.safetensors").exists()
