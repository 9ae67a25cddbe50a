"""An output folder or a build, as a trainer's dataset, and what a tokenizer and a model need to fit it."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from packer.errors import PackerError, wrong_argument
from packer.store.arrow import flat
from packer.store.download import RemoteShards
from packer.store.manifest import MANIFEST, PARTS
from packer.store.remote import Remote
from packer.store.shards import ShardsFolder
from packer.store.tokenizer import GENERATION_CONFIG
from packer.urls import is_url

TRAINERS = {"sft": "SFTTrainer or Trainer", "dpo": "DPOTrainer or RewardTrainer", "kto": "KTOTrainer"}


class Folder:
    def __init__(self, place: Path | Remote, task: str, is_of_build: bool = False) -> None:
        self.place, self.is_of_build = place, is_of_build
        self.dir = place.url if isinstance(place, Remote) else place
        self.shards = RemoteShards(place.url) if isinstance(place, Remote) else ShardsFolder(place)
        if self.shards.task != task:
            raise PackerError(
                f"{place}: was tokenized with --task {self.shards.task}, and this trainer needs --task {task}.",
                f"Use packer.trainers.{TRAINERS[self.shards.task]}, or tokenize again.",
            )
        with tempfile.TemporaryDirectory() as scratch:
            files = self.shards.tokenizer_folder(Path(scratch))
            # The shards may have been copied alone.
            self.tokenizer = AutoTokenizer.from_pretrained(files) if (files / MANIFEST).exists() else None
            generation = files / GENERATION_CONFIG
            config = json.loads(generation.read_bytes()) if generation.exists() else {}
        self.stops = {name: config[name] for name in ("eos_token_id", "stop_strings") if name in config}

    def __len__(self) -> int:
        return self.shards.manifest["counts"]["samples"]

    def vocabulary(self) -> dict[str, int]:
        return self.tokenizer.get_vocab() if self.tokenizer else {}

    def greatest_id(self, rank: int) -> int:
        return max(int(flat(rows.column("input_ids")).max()) for rows in self.shards.batches(rank % self.shards.dp))


def parts_of(name: str, given: Any, task: str) -> tuple[Folder, Folder | None]:
    """The training part and the validation part of a build, or an output folder and None."""
    if not isinstance(given, str | Path):
        raise wrong_argument(name, given, "the path or URL of an output folder or of a build")
    place = Remote(str(given)) if is_url(given) else Path(given).absolute()
    train, validation = (place / part for part in PARTS)
    if _is_output(place) or not _is_output(train):
        return Folder(place, task), None
    return Folder(train, task, is_of_build=True), Folder(validation, task) if _is_output(validation) else None


def _is_output(place: Path | Remote) -> bool:
    return _exists(place / "shards" / MANIFEST) or _exists(place / "tokens" / MANIFEST)


def _exists(file: Path | Remote) -> bool:
    return bool(file.find()) if isinstance(file, Remote) else file.exists()


def require_tokenizer(folder: Folder, given: Any) -> None:
    """`given` may have more tokens, such as one for padding."""
    ids = getattr(given, "tokenizer", given).get_vocab()
    for token, number in folder.vocabulary().items():
        if ids.get(token) != number:
            raise PackerError(
                f"{folder.place}: was not made with the trainer's tokenizer. In the data, {token!r} is id {number}.",
                "Leave processing_class out, or tokenize again with --tokenizer set to the model.",
            )


def require_models_tokenizer(folder: Folder, model: str) -> None:
    """The model's may have fewer tokens, as after --add-tokens. A model that came with none cannot be checked."""
    tokens = {}
    with suppress(OSError, ValueError):
        if model and cached_file(model, "tokenizer_config.json"):
            tokens = {number: token for token, number in AutoTokenizer.from_pretrained(model).get_vocab().items()}
    for token, number in folder.vocabulary().items():
        if tokens.get(number, token) != token:
            raise PackerError(
                f"{folder.place}: was not made with the tokenizer of {model}. The id {number} is {token!r} in the "
                f"data, and {tokens[number]!r} to the model.",
                f"Tokenize again with --tokenizer {model}. To teach the model the data's tokenizer, pass that one as "
                "processing_class.",
            )
