"""A tokenizer as transformers loads it.

packer never reads a model's tokenizer.json in its place: transformers picks a class by rules that change from version
to version, and the class may replace the file's steps, as it does for SmolLM2.
"""

import os
import re
import sys
from typing import Any

from packer.errors import PackerError
from packer.hub import model_json

# How transformers 4 fails on such a tokenizer: it lacks the class, and takes `extra_special_tokens` for a dict.
SAVED_BY_TRANSFORMERS_5 = re.compile("class TokenizersBackend does not exist|'list' object has no attribute 'keys'")
MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def load_with_transformers(name: str, trust_remote_code: bool) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns that torch is missing
    # With USE_TORCH=0, transformers 4 takes torch for missing. Version 5 does so only if it cannot find it.
    hides_torch = os.environ.get("USE_TORCH") == "0" and "torch" not in sys.modules
    if hides_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        tokenizer = _from_pretrained(name, trust_remote_code)
        # From a folder with a config and no vocabulary, transformers builds a tokenizer that drops all text.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 2:
            raise ValueError("it has no vocabulary")
    except Exception as error:  # each tokenizer class and the hub raise their own
        if "trust_remote_code" in str(error):
            raise PackerError(
                f"--tokenizer {name}: needs to run code of its own.", "Read that code, then pass --trust-remote-code."
            ) from None
        raise PackerError(
            f"--tokenizer {name}: cannot be loaded ({str(error).strip().partition(chr(10))[0]}).",
            "Name a model on the hub, or a folder that `save_pretrained` wrote.",
        ) from None
    finally:
        if hides_torch:
            del sys.modules["torch"]
    return tokenizer


def _from_pretrained(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (ValueError, AttributeError) as error:
        if not SAVED_BY_TRANSFORMERS_5.search(str(error)):
            raise
        return PreTrainedTokenizerFast.from_pretrained(name, extra_special_tokens={})
    # Where mistral-common is installed, a model with a tekken.json gets a class with no template and no offsets.
    if type(tokenizer).__name__.startswith("MistralCommon"):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    if _has_wrong_pattern(name, tokenizer):
        return type(tokenizer).from_pretrained(name, fix_mistral_regex=True)
    return tokenizer


def _has_wrong_pattern(name: str, tokenizer: Any) -> bool:
    """transformers leaves this mark where it warns. It suspects other makers' models too, which the fix would harm."""
    parts = (tokenizer, getattr(tokenizer, "backend_tokenizer", None))
    is_marked = any(getattr(part, "fix_mistral_regex", None) is False for part in parts)
    return is_marked and model_json(name, "config.json").get("model_type") in MISTRAL_TYPES
