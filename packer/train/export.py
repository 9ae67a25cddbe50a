"""packer.export: write the data for a trainer, whole or not at all, or refuse what the trainer would get wrong."""

from contextlib import nullcontext
from pathlib import Path

from packer.arguments import takes
from packer.errors import PackerError, UsageError
from packer.model import Json
from packer.options import Export, Target
from packer.store.builds import on_disk, parts_of
from packer.store.manifest import (
    MANIFEST,
    checksum,
    describe_files,
    foreign_files,
    in_the_way,
    read_manifest,
    require_sealed_or_free,
    write_manifest,
)
from packer.store.shards import ShardsFolder
from packer.store.staging import staging_beside
from packer.store.tokenizer import read_facts
from packer.store.tokens import TokensFolder
from packer.store.upload import uploading
from packer.train import targets
from packer.train.job import Job
from packer.train.models import HAS_SAMPLING_STRATEGY, installed, require_apart
from packer.train.preferences import for_preferences
from packer.urls import is_url, shown

FOLDERS = ("datasets", "llamafactory", "jsonl")
READ_LOCALLY = ("megatron", "datasets", "llamafactory", "axolotl")  # so their settings name a copy of a URL
# LLaMA-Factory's mask takes the place of the model's own, so it would undo a sliding window.
FULL_ATTENTION = ("deepseek_v3", "gemma", "glm4", "granite", "llama", "olmo", "olmo2", "qwen2", "qwen3", "qwen3_moe")
WITHOUT_EXPORT = "Train with packer.trainers or packer.ShardDataset(model=...)"
WRITERS = {
    "trl": targets.for_trainer,
    "hf": targets.for_trainer,
    "axolotl": targets.for_axolotl,
    "megatron": targets.for_megatron,
    "llamafactory": targets.for_llamafactory,
    "datasets": targets.as_datasets,
    "jsonl": targets.as_jsonl,
}
ADDED_TOKENS = """\
The data has tokens from --add-tokens. Train and serve with its tokenizer (copy it first if it is in a bucket), and \
an embedding of at least {size} rows:

tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})
model.resize_token_embeddings(max({size}, model.get_input_embeddings().num_embeddings))
"""


@takes(Export)
def export(options: Export) -> Json:
    """Do what `packer export` does, and return what its `--json` prints."""
    return on_disk(options.dir, lambda root: _export(root, options))


def _export(root: Path, options: Export) -> Json:
    to, out, parts = options.to, options.out, parts_of(root)
    name = shown(out) if is_url(out) else str(Path(out))
    is_build = parts != [root]
    is_folder, names_parquet = is_build or to in FOLDERS, Path(name).suffix == ".parquet"
    if is_build and names_parquet:
        raise UsageError(
            f"--out {name}: the export of a build is a folder, which holds each part.",
            f"Leave off .parquet, or export {parts[0]} alone.",
        )
    if to == "megatron" and not is_folder and not names_parquet:
        raise UsageError(
            f"--out {name}: Megatron-Bridge recognises the format by the file's name.", "End it in .parquet."
        )
    needs_copy = is_url(out) and to in READ_LOCALLY
    final_path = Path(name).name if needs_copy else name
    destination = uploading(out, "export" if is_folder else "file") if is_url(out) else nullcontext(Path(out))
    with destination as local, staging_beside(local) as (place, stage):
        _require_ours(place, is_folder)
        opened = TokensFolder if to == "datasets" else ShardsFolder
        folders = {part.name if is_build else "": opened(part) for part in parts}
        for folder in folders.values():
            _require_served(to, folder, options.proved_apart)
        job = Job(to, folders, stage.new / place.name, final_path)
        if needs_copy:
            job.advice.append(f"First copy {name} to {final_path} where the trainer runs.")
        if is_folder:
            job.path.mkdir()
        settings = (WRITERS[to] if job.train.task == "sft" or to == "jsonl" else for_preferences)(job)
        tokens = job.train if to == "datasets" else job.train.tokens
        if tokens and tokens.has_tokenizer and (facts := tokens.from_tokenizer(read_facts)).new_tokens:
            job.advice.append(ADDED_TOKENS.format(folder=str(tokens.root / "tokenizer"), size=facts.embedding_size))
        if is_folder:
            made_from = job.train.fingerprint if to == "datasets" else job.train.manifest["tokens_fingerprint"]
            body = {"to": to, "tokens_fingerprint": made_from, "files": describe_files(job.path)}
            write_manifest(job.path, "export", body)
        stage.publish()
    return {"to": to, "out": name, "rows": job.rows, "settings": settings, "advice": job.advice, "warnings": []}


def _require_served(to: Target, folder: TokensFolder | ShardsFolder, proved_apart: bool) -> None:
    root, task = folder.root, folder.task
    if to == "trl-reward" and task != "dpo":
        raise PackerError(
            f"{root}: was tokenized with --task {task}, and RewardTrainer needs pairs.",
            "Tokenize pairs with --task dpo, or export --to trl.",
        )
    if task != "sft" and to not in ("trl", "trl-reward", "jsonl"):
        raise PackerError(
            f"{root}: holds preference data (--task {task}), and with --to {to} a trainer would imitate every "
            "answer, the bad ones too.",
            "Export --to trl or --to jsonl, or train with packer.trainers.",
        )
    if folder.images if isinstance(folder, ShardsFolder) else folder.image_files:
        raise PackerError(f"{root}: has images, and an export would hold no pixels.", f"{WITHOUT_EXPORT}.")
    if folder.is_weighted and to != "jsonl":
        raise PackerError(
            f"{root}: has loss weights other than 0 and 1, which the trainer of --to {to} would ignore.",
            f"{WITHOUT_EXPORT}, or export --to jsonl.",
        )
    if isinstance(folder, ShardsFolder) and folder.shares:
        raise PackerError(
            f"{folder.path}: its samples share prefixes, and in an export they would train without them.",
            f"{WITHOUT_EXPORT}. Or balance without --share-prefixes; in a recipe, that is `share_prefixes: false`.",
        )
    if isinstance(folder, ShardsFolder) and folder.is_packed and task == "sft" and to != "jsonl" and not proved_apart:
        _require_apart(folder, to)


def _require_apart(shards: ShardsFolder, to: Target) -> None:
    # Not --to trl: it passes boundaries even for one sample, and some layers refuse them without their kernels.
    unpack = f"balance with --batch-size 1 and export --to {to if to == 'megatron' else 'hf'}"
    if to in ("axolotl", "llamafactory"):
        unpack = "export --to datasets"
    # An older transformers refuses the printed settings, so it cannot be the one that trains.
    transformers = None if to in ("megatron", "llamafactory") else max(installed("transformers"), HAS_SAMPLING_STRATEGY)
    model = require_apart(shards, transformers, unpack, "--proved-apart")
    is_plain = model.model_type in FULL_ATTENTION and set(model.layer_types) <= {"full_attention"}
    if to == "llamafactory" and (model.outer_type or not is_plain):
        raise PackerError(
            f"{shards.path}: has rows of several samples, and LLaMA-Factory's mask for them is right only for a text "
            f"model with full attention in every layer. This {model.model_type} model is not known to be one.",
            "Export --to datasets, or pass --proved-apart if you know that it is.",
        )


def _require_ours(place: Path, as_folder: bool) -> None:
    """Only an earlier export, unchanged, may be replaced."""
    if not as_folder:
        require_sealed_or_free(place)
        return
    foreign_files(place)  # raises if the folder is not packer's
    if (place / MANIFEST).exists():
        manifest = read_manifest(place)
        if manifest["kind"] != "export":
            raise in_the_way(place)
        for file in manifest["files"]:
            if (path := place / file["name"]).is_file() and checksum(path) != file["checksum"]:
                raise in_the_way(path)
