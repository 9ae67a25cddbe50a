"""An argument of the wrong type gets a clear error from every public function, never a traceback from deep inside."""

import inspect
import json
import shutil
import traceback
from pathlib import Path

import numpy as np
import pytest

import packer
from tests.promises.record import RELEASED

TEXT = "./a=1"  # as a name, it can only be a local path
ODD_VALUES = [None, True, -1, 2.5, float("nan"), TEXT, b"x", [], [None], [[1]], {}, {1: 2}, {"a": object()}]
ODD_VALUES += [object(), np.arange(3), lambda *_: None, Path(TEXT)]


def filled_dock():
    dock = packer.TransferDock(2, 2, ["train"])
    dock.put_experience({"ids": [[1], [2], [3], [4]]}, range(4))
    return dock


def on_a_new_dock(name):
    def call(**arguments):
        return getattr(filled_dock(), name)(**arguments)

    call.__signature__ = inspect.signature(getattr(filled_dock(), name))
    return call


# Arguments with which each function works.
RIGHT = {
    "tokenize": {"data": "groups.jsonl", "tokenizer": "tiny"},
    "balance": {"dir": "groups", "dp": 2},
    "check": {"dir": "groups"},
    "diff": {"old": "groups", "new": "moss"},
    "inspect": {"path": "groups"},
    "inspect raw data": {"path": "groups.jsonl", "tokenizer": "tiny"},
    "stats": {"dir": "groups"},
    "report": {"dir": "groups"},
    "export": {"dir": "groups", "to": "trl", "out": "out.parquet", "proved_apart": True},
    "init": {"data": "groups.jsonl", "tokenizer": "tiny", "out": "new.yaml"},
    "build": {"recipe": "mixture.yaml", "out": "mixture"},
    "get_seqlen_balanced_partitions": {"seqlen_list": [1, 2, 3, 4], "k_partitions": 2, "equal_size": True},
    "TransferDock": {"prompts_num": 2, "n_samples_per_prompt": 2, "consumers": ["train"]},
    "put_experience": {"data": {"reward": [1]}, "indexes": [0]},
    "get_experience": {"consumer": "train", "columns": ["ids"], "count": 2},
    "all_consumed": {"consumer": "train"},
}


def crashes_of(function, right):
    """Each odd value in each argument, and what it raised if that was not an error for the user."""
    function(**right)
    crashes = []
    for name in inspect.signature(function).parameters:
        if name == "_ray_trace_ctx":  # Ray adds it to the signatures of a class that another test made an actor of
            continue
        for value in ODD_VALUES:
            if name == "ray" and value is TEXT:  # the right type, which Ray would try to reach
                continue
            Path("new.yaml").unlink(missing_ok=True)  # init never replaces a file
            try:
                result = function(**right | {name: value})
                if isinstance(result, dict):
                    json.dumps(result)
            except Exception as error:
                if not is_for_the_user(error):
                    crashes.append(f"{name}={value!r}: {error!r}")
    return crashes


def is_for_the_user(error):
    """The tools for RL trainers raise a plain ValueError of their own."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    is_from_rl = Path(origin.filename).parent.name == "rl" and origin.line.startswith("raise ValueError")
    return isinstance(error, packer.PackerError) or is_from_rl


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", RIGHT)
def test_a_value_of_any_type_gives_a_result_or_a_packer_error(case, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    Path("mixture.yaml").write_text("tokenizer: tiny\nsources: {groups: groups.jsonl}\n")
    name = case.split()[0]
    function = getattr(packer, name) if name in packer.__all__ else on_a_new_dock(name)
    assert crashes_of(function, RIGHT[case]) == []


def test_every_public_name_is_swept():
    swept_in_extras = {"ShardDataset", "assert_samples_apart"}
    assert set(packer.__all__) - RIGHT.keys() == {"PackerError", *swept_in_extras}
