"""packer.tokenize: from the arguments to a published folder."""

import os
from contextlib import suppress
from pathlib import Path

from packer.arguments import takes
from packer.errors import PackerError
from packer.model import Json
from packer.options import (
    Settings,
    Tokenize,
)
from packer.read.chunks import CHUNK_BYTES
from packer.read.files import plain_size
from packer.read.sources import find_sources
from packer.store.manifest import MANIFEST, PARTS, checksum, foreign_files, in_the_way, read_manifest
from packer.store.staging import staging
from packer.store.tokens import REJECTED, TokensFolder
from packer.tokenizing.chunk import InvalidInput, tokenize_chunk
from packer.tokenizing.run import prepare_job, write_tokens
from packer.tokenizing.serving import prepare_for_serving
from packer.workers import Workers


@takes(Tokenize)
def tokenize(options: Tokenize) -> Json:
    """Do what `packer tokenize` does, and return what its `--json` prints."""
    root, settings = options.out, options.part(Settings)
    with staging(root, "tokenize") as stage, Workers(options.workers, options.ray) as pool:
        require_ours(root)
        _require_no_build(root)
        sources, warnings = find_sources(options.data, stage.scratch, settings.split, settings.subset)
        size = plain_size(sources)
        if (size or 0) > 2 * CHUNK_BYTES:
            pool.warm_up(tokenize_chunk)
        job = prepare_job(settings, sources, options.trust_remote_code, stage.new / "tokenizer")
        try:
            summary = write_tokens(job, stage, sources, size, pool, options.progress)
        except InvalidInput as error:
            cause, way_out = error.args
            way_out += f", or pass --skip-invalid to list it in {root / REJECTED} and go on."
            raise PackerError(cause, way_out) from None
        summary |= prepare_for_serving(stage.new, job, summary.pop("endings"))
        require_ours(root)
        stage.publish()
    return {"out": str(root), **summary, "warnings": warnings + summary["warnings"] + _stale_shards(root)}


def require_ours(root: Path) -> None:
    for name in ("tokens", "tokenizer"):
        foreign_files(root / name)  # raises if the folder is not packer's
    path = root / REJECTED
    if not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_file():
        raise in_the_way(path)
    if (root / "tokens" / MANIFEST).exists():
        is_ours = checksum(path) == read_manifest(root / "tokens", sealed=False).get("rejected_checksum")
    else:  # the user removed tokens/ to start again
        with path.open("rb") as lines:
            is_ours = (root / "tokenizer" / MANIFEST).exists() and all(
                line.startswith(b'{"source": ') for line in lines
            )
    if not is_ours:
        raise in_the_way(path)


def _require_no_build(root: Path) -> None:
    try:
        is_built = "recipe" in read_manifest(root / PARTS[0] / "tokens", sealed=False)
    except PackerError:
        return
    if is_built:
        raise PackerError(
            f"{root}: holds the parts of a build, and other commands would read the new tokens in their place.",
            f"Name another folder with --out, or remove {root / PARTS[0]} and {root / PARTS[1]}.",
        )


def _stale_shards(root: Path) -> list[str]:
    with suppress(PackerError):
        if read_manifest(root / "shards")["tokens_fingerprint"] != TokensFolder(root).fingerprint:
            return [f"{root / 'shards'} was made from the earlier tokens; run `packer balance` again."]
    return []
