"""The files of a model or a data set on the Hugging Face hub, and why they cannot be had. A model may be a folder."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packer.errors import PackerError
from packer.model import Json

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
HEAD_SECONDS = 3


def model_file(model: str, file: str) -> Path | None:
    """None if the model has no such file, or it cannot be fetched."""
    if Path(model).is_dir():
        return path if (path := Path(model, file)).is_file() else None

    from huggingface_hub import hf_hub_download

    with suppress(PackerError), _explained(model, model):
        return Path(hf_hub_download(model, file))
    return None


def model_json(model: str, file: str) -> Json:
    """Empty if the model has no such file."""
    path = model_file(model, file)
    try:
        value = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise PackerError(f"{path}: is not valid JSON ({error}).", "Fix it, or download it again.") from None
    return value if isinstance(value, dict) else {}


def current_commit(flag: str, model: str) -> str | None:
    """None if the model has no tokenizer_config.json."""
    if commit := _public_commit(model):
        return commit

    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    with _explained(f"{flag} {model}", model):
        try:
            return get_hf_file_metadata(hf_hub_url(model, "tokenizer_config.json")).commit_hash
        except errors.EntryNotFoundError:
            return None
        except Exception:
            # What was downloaded earlier still serves, as it does in transformers.
            for file in ("tokenizer_config.json", "config.json"):
                if isinstance(path := try_to_load_from_cache(model, file), str):
                    return Path(path).parent.name
            raise


def _public_commit(model: str) -> str | None:
    """A shortcut past the import of huggingface_hub, which would be a quarter of a short run's time.

    It sends no token and follows no redirect. Whatever it does not settle is left to that library.
    """
    is_offline = any(os.environ.get(name) for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    if is_offline or "huggingface_hub" in sys.modules or not HUB_NAME.fullmatch(model):
        return None

    from http.client import HTTPException
    from urllib import request

    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    opener = request.OpenerDirector()
    for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler(), request.UnknownHandler()):
        opener.add_handler(handler)
    with suppress(OSError, ValueError, HTTPException):
        head = request.Request(f"{endpoint}/{model}/resolve/main/tokenizer_config.json", method="HEAD")
        with opener.open(head, timeout=HEAD_SECONDS) as response:
            return response.headers.get("X-Repo-Commit") if response.status < 400 else None
    return None


def data_set_files(name: str) -> tuple[str, list[str]]:
    """Its commit and its files. The hub's cache may hold only some, so the list is noted for HF_HUB_OFFLINE."""
    from huggingface_hub import HfApi, constants, snapshot_download

    note = Path(constants.HF_ASSETS_CACHE, "packer", f"{name}.json")
    with _explained(name, f"datasets/{name}"):
        if constants.HF_HUB_OFFLINE and note.exists():
            return json.loads(note.read_bytes())
        if constants.HF_HUB_OFFLINE:  # another tool may have downloaded it
            folder = Path(snapshot_download(name, repo_type="dataset", local_files_only=True))
            return folder.name, [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        commit = HfApi().dataset_info(name, timeout=30).sha
        entries = HfApi().list_repo_tree(name, repo_type="dataset", revision=commit, recursive=True)
        files = [entry.path for entry in entries if hasattr(entry, "size")]  # a folder has none
    with suppress(OSError):  # a shared cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        (draft := note.with_suffix(f".{os.getpid()}")).write_text(json.dumps([commit, files]))
        draft.replace(note)
    return commit, files


def data_set_file(name: str, commit: str, file: str) -> str:
    """Its path in the hub's cache."""
    from huggingface_hub import hf_hub_download

    with _explained(name, f"datasets/{name}"):
        return hf_hub_download(name, file, repo_type="dataset", revision=commit)


@contextmanager
def _explained(name: str, page: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        way_out = f"Accept its licence at {constants.ENDPOINT}/{page}, then run `hf auth login` with that account."
        raise PackerError(f"{name}: is gated.", way_out) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        way_out = "Check the spelling. If it is private, run `hf auth login`."
        raise PackerError(f"{name}: is neither on this disk nor on the hub.", way_out) from None
    except Exception as error:  # each version of the client passes on the errors of another HTTP library
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else " ".join(str(error).split()).rstrip(".")
        raise PackerError(
            f"{name}: is not on this disk, and cannot be fetched from the hub ({cause}).",
            "Check the name, the connection and your login, or download it and name its folder.",
        ) from None
