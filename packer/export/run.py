"""Write an export whole or not at all."""

import os
from pathlib import Path

from packer.choices import Target
from packer.errors import UsageError
from packer.export.parquet import is_our_parquet, rows_a_step, write_parquet
from packer.export.samples import write_datasets, write_jsonl
from packer.export.settings import datasets_settings, jsonl_advice, parquet_settings
from packer.folder.arrow import sizes_of
from packer.folder.manifest import MANIFEST, describe_files, read_manifest, write_manifest
from packer.folder.staging import foreign_files, in_the_way, staging_beside
from packer.kinds import Json
from packer.shards.folder import ShardsFolder
from packer.tokens.folder import TokensFolder


def export(root: Path, target: Target, out: Path) -> Json:
    if target == "megatron" and out.suffix != ".parquet":
        raise UsageError(f"--out {out}: Megatron-Bridge tells the format by the name.", "End it in .parquet.")
    place = Path(os.path.abspath(out))  # noqa: PTH100 (resolve() would follow a link)
    with staging_beside(place) as stage:
        new = stage.new / place.name
        if target == "datasets":
            tokens = TokensFolder(root)
            _require_our_folder(out)
            rows, made_from = write_datasets(tokens, new, stage.scratch), tokens.fingerprint
            settings, advice = datasets_settings(out, tokens.manifest["settings"]["max_length"])
        elif target == "jsonl":
            shards = ShardsFolder(root)
            _require_our_folder(out)
            rows, made_from = write_jsonl(shards, new), shards.manifest["tokens_fingerprint"]
            settings, advice = {}, jsonl_advice(shards.dp)
        else:
            shards = ShardsFolder(root)
            if os.path.lexists(out) and (out.is_symlink() or not is_our_parquet(out)):
                raise in_the_way(out)
            accumulation = rows_a_step(shards, target)
            rows = write_parquet(shards, target, new)
            batches = (batch for rank in range(shards.dp) for batch in shards.batches(rank, verified=False))
            longest = max(int(sizes_of(batch.column("input_ids")).max()) for batch in batches)
            settings, advice = parquet_settings(target, out, shards.dp, accumulation, longest)
        if new.is_dir():
            write_manifest(new, "export", {"to": target, "tokens_fingerprint": made_from, "files": describe_files(new)})
        stage.publish()
    return {"to": target, "out": str(out), "rows": rows, "settings": settings, "advice": advice}


def _require_our_folder(out: Path) -> None:
    foreign_files(out)
    if (out / MANIFEST).exists() and read_manifest(out).get("kind") != "export":
        raise in_the_way(out)
