"""A tokenizer's name to a tokenizer/ folder. It is cached by content, since transformers takes seconds to import."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from packer.encode.describe import Additions, describe
from packer.encode.hub import current_commit
from packer.errors import PackerError
from packer.store.disk import cache_folder
from packer.store.manifest import (
    checksum,
    code_fingerprint,
    describe_files,
    fingerprint,
    read_manifest,
    verify,
    write_manifest,
)

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot")
LARGEST_FILE = 256 << 20


def resolve_tokenizer(name: str, trust_remote_code: bool, folder: Path, additions: Additions | None = None) -> str:
    """Fill the new `folder`, and return the fingerprint of its content."""
    key = _content_key(name, additions)
    # Code can read anything, so no key covers what it does.
    cached = cache_folder() / "tokenizers" / key if key and not trust_remote_code else None
    if cached and _is_whole(cached):
        shutil.copytree(cached, folder)
        return fingerprint(read_manifest(folder))

    folder.mkdir()
    describe(name, trust_remote_code, additions, folder)
    manifest = write_manifest(folder, "tokenizer", {"made_from": key, "files": describe_files(folder)})
    if cached:
        with suppress(OSError):  # a cache that cannot be written costs only time
            cached.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
                copy = shutil.copytree(folder, Path(scratch) / key)
                if not _is_whole(cached):  # another run may be reading a whole one
                    shutil.rmtree(cached, ignore_errors=True)
                copy.rename(cached)
    return fingerprint(manifest)


def _is_whole(folder: Path) -> bool:
    try:
        for file in read_manifest(folder)["files"]:
            verify(folder, file)
    except (PackerError, OSError):
        return False
    return True


def _content_key(name: str, additions: Additions | None) -> str:
    """Empty where the content cannot be told without loading the tokenizer."""
    folder = Path(name)
    content: object
    if folder.is_dir():
        paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
        content = [
            (path.name, checksum(path))
            for path in paths
            if path.is_file() and path.suffix not in WEIGHTS and path.stat().st_size <= LARGEST_FILE
        ]
    elif folder.exists() or name.startswith((".", "/", "~")):
        raise PackerError(f"--tokenizer {name}: is not a folder.", "Name a folder that holds the tokenizer's files.")
    elif commit := current_commit("--tokenizer", name):
        content = [name, commit]
    else:
        return ""
    return fingerprint(
        [content, additions, code_fingerprint("encode/*.py", "store/tokenizer.py", "store/images.py", "model.py")]
    )
