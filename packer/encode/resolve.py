"""A tokenizer's name to a tokenizer/ folder. It is cached by content, since transformers takes a second to import."""

import shutil
from contextlib import suppress
from pathlib import Path

from packer.encode.describe import Additions, describe
from packer.errors import PackerError
from packer.hub import current_commit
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
    if cached:
        with suppress(OSError, PackerError):  # the copy is what is checked, since another run may write to the cache
            manifest = read_manifest(shutil.copytree(cached, folder))
            for file in manifest["files"]:
                verify(folder, file)
            return fingerprint(manifest)
        shutil.rmtree(folder, ignore_errors=True)

    folder.mkdir()
    describe(name, trust_remote_code, additions, folder)
    manifest = write_manifest(folder, "tokenizer", {"made_from": key, "files": describe_files(folder)})
    if cached:
        with suppress(OSError):  # a cache that cannot be written costs only time
            shutil.copytree(folder, cached, dirs_exist_ok=True)
    return fingerprint(manifest)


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
