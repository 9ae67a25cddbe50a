"""A model's files, from a folder or from the hub, and why they cannot be had."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from packer.errors import PackerError
from packer.model import Json

MODEL_NAME = re.compile(r"([\w.-]+/)?[\w.-]+", re.ASCII)
HEAD_SECONDS = 3


def model_file(model: str, file: str) -> Path | None:
    """None if the model has no such file, or it cannot be fetched."""
    if Path(model).is_dir():
        return path if (path := Path(model, file)).is_file() else None

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, file))
    except Exception:  # each version of the client and of its HTTP library raises its own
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
    """The commit of a model on the hub, or None if it has no tokenizer_config.json. Raise if it cannot be had."""
    if commit := _public_commit(model):
        return commit

    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        return get_hf_file_metadata(hf_hub_url(model, "tokenizer_config.json")).commit_hash
    except errors.EntryNotFoundError:
        return None
    except Exception as error:
        # What was downloaded earlier still serves, as it does in transformers.
        for file in ("tokenizer_config.json", "config.json"):
            with suppress(errors.HFValidationError):
                if isinstance(path := try_to_load_from_cache(model, file), str):
                    return Path(path).parent.name
        cause, way_out = _explain(model, error)
        raise PackerError(f"{flag} {model}: {cause}", way_out) from None


def _explain(model: str, error: Exception) -> tuple[str, str]:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            "is a gated model.",
            f"Accept its licence at {constants.ENDPOINT}/{model}, then run `hf auth login` with that account.",
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "is not a folder, and the hub has no model of that name.",
            "Check the spelling. If the model is private, run `hf auth login`.",
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        return (
            f"the hub answered with HTTP status {status}.",
            "Run `hf auth login` with a token that may read the model." if status in (401, 403) else "Try again later.",
        )
    if constants.HF_HUB_OFFLINE:
        return "has not been downloaded, and HF_HUB_OFFLINE is set.", "Unset it, or name a folder that holds the model."
    return (
        f"has not been downloaded, and the hub cannot be reached ({str(error).partition(chr(10))[0]}).",
        "Check the network, or name a folder that holds the model.",
    )


def _public_commit(model: str) -> str | None:
    """A shortcut past the import of huggingface_hub, which would be a quarter of a short run's time.

    It sends no token and follows no redirect. Whatever it does not settle is left to that library.
    """
    is_offline = any(os.environ.get(name) for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    if is_offline or "huggingface_hub" in sys.modules or not MODEL_NAME.fullmatch(model):
        return None

    from http.client import HTTPException
    from urllib import request

    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    opener = request.OpenerDirector()
    for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler(), request.UnknownHandler()):
        opener.add_handler(handler)
    try:
        head = request.Request(f"{endpoint}/{model}/resolve/main/tokenizer_config.json", method="HEAD")
        response: Any = opener.open(head, timeout=HEAD_SECONDS)
    except (OSError, ValueError, HTTPException):
        return None
    with response:
        return response.headers.get("X-Repo-Commit") if response.status < 400 else None
