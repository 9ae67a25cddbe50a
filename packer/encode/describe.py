"""Write down all that packer needs of a tokenizer, so that only the first run with it loads transformers."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from packer.encode.pretrained import load_with_transformers
from packer.encode.reference import PROBES
from packer.encode.templates import processor_templates
from packer.hub import model_json
from packer.model import Json, TokenizerFacts
from packer.store.images import PROCESSOR_FILES, VISION, Vision
from packer.store.tokenizer import ARCHITECTURE, FACTS, GENERATION_CONFIG, Architecture, write_pieces

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
NO_LIMIT = 10**9  # a tokenizer that knows of no limit gives a huge `model_max_length`
# Steps that a fast encoder has and that keep every character, so that a running sum of lengths gives offsets.
KEEPING = {"Sequence", "NFC", "ByteLevel", "Split", "Digits", "Prepend", "Replace", "Metaspace"}
# Not every config lists its layers. These words in its keys then show what it has beside plain attention.
LAYERS_BY_KEY = {
    "alibi": "^alibi$",
    "conv": "conv_|conv1d",
    "indexed_attention": "^index_topk$",
    "linear_attention": "^linear_(attn|key)_",
    "mamba": "mamba|ssm_",
}


class Additions(NamedTuple):
    """What --add-tokens changes in a tokenizer."""

    tokens: list[str]
    eos: str | None


def describe(name: str, trust_remote_code: bool, additions: Additions | None, folder: Path) -> None:
    tokenizer = load_with_transformers(name, trust_remote_code)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    has_offsets = backend is not None and not tokenizer.split_special_tokens and _adds_no_step(tokenizer, backend)
    tokenizer.chat_template = tokenizer.chat_template or processor_templates(name) or None
    config = model_json(name, "config.json")
    if "vision_config" in config:
        _describe_vision(name, config, folder)
    outer_type = config.get("model_type") if config.get("text_config") else None
    config |= config.get("text_config") or {}
    generation = model_json(name, GENERATION_CONFIG)
    stop_ids = _listed(generation or config, "eos_token_id") or [tokenizer.eos_token_id]
    if generation:
        generation.pop("_from_model_config", None)  # or transformers would make it anew from config.json
        (folder / GENERATION_CONFIG).write_text(json.dumps(generation, indent=2))
    if additions:
        _add_to(tokenizer, additions)
    if has_offsets or additions:
        tokenizer.save_pretrained(folder, save_jinja_files=False)
    pipeline = _compacted(folder / "tokenizer.json") if has_offsets else {}

    added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    model = pipeline.get("model", {})
    ids = model["vocab"] if model.get("type") == "BPE" else tokenizer.get_vocab()  # which is three times slower
    write_pieces(folder, ids, added, lambda text: tokenizer.encode(text, add_special_tokens=False))
    templates = tokenizer.chat_template or {}
    opening = tokenizer.encode("a")[0]
    has_bos = opening in added and opening != tokenizer.encode("a", add_special_tokens=False)[0]
    pad_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    facts = TokenizerFacts(
        templates=templates if isinstance(templates, dict) else {"default": templates},
        named_tokens={key: text for key, text in sorted(tokenizer.special_tokens_map.items()) if isinstance(text, str)},
        special=sorted({*special, *tokenizer.all_special_tokens}),
        added=sorted(added.values()),
        bos=added[opening] if has_bos else "",
        pad_id=next(number for number in pad_ids if number is not None),
        hidden_size=_first_number(config, "hidden_size", "n_embd", "d_model"),
        has_offsets=has_offsets,
        fast_refusal=_fast_refusal(pipeline) if has_offsets else "the tokenizer is written in Python",
        composes=any(step["type"] == "NFC" for step in _steps(pipeline.get("normalizer"))),
        stops_generation=[added[number] for number in stop_ids if number in added]
        + _listed(generation, "stop_strings"),
        context_length=_context_length(config, tokenizer.model_max_length),
        new_tokens=additions.tokens if additions else [],
        embedding_size=max(*ids.values(), *added) + 1,
        is_sentencepiece=model.get("byte_fallback", False),
        cuts_before=_cuts_before(pipeline.get("added_tokens", [])),
    )
    (folder / FACTS).write_text(json.dumps(asdict(facts)))
    if isinstance(config.get("model_type"), str):
        architecture = Architecture(config["model_type"], _layer_types(config), outer_type)
        (folder / ARCHITECTURE).write_text(json.dumps(architecture._asdict()))


def _describe_vision(name: str, config: Json, folder: Path) -> None:
    """With these files, the processor loads from tokenizer/. A model that lacks them is taken to read only text."""
    files = {file: content for file in PROCESSOR_FILES if (content := model_json(name, file))}
    token_id = config.get("image_token_id", config.get("image_token_index"))
    if not files or not isinstance(token_id, int):
        return
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content, indent=2))

    def size(part: Json, layers: int, width: int) -> int:
        """The defaults are transformers' usual ones, since a config may leave those out."""
        width = _first_number(part, "embed_dim", "hidden_size") or width
        return (_first_number(part, "depth", "num_hidden_layers") or layers) * width**2

    vision = config["vision_config"] or {}
    patch_values = 3 * (_first_number(vision, "patch_size") or 14) ** 2 * vision.get("temporal_patch_size", 1)
    work = size(vision, 12, 768) / size(config.get("text_config") or config, 32, 4096)
    (folder / VISION).write_text(json.dumps(Vision(token_id, patch_values, work)._asdict()))


def _compacted(path: Path) -> Json:
    """Take out the indentation, which is over half of what every worker would have to read."""
    source = msgspec.json.format(path.read_bytes(), indent=-1)
    path.write_bytes(source)
    return _without_merges(source)


def _without_merges(source: bytes | msgspec.Raw) -> Json:
    """They would take four times as long to parse as all the rest."""
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    parts.pop("merges", None)
    return {key: _without_merges(part) if key == "model" else msgspec.json.decode(part) for key, part in parts.items()}


def _add_to(tokenizer: Any, additions: Additions) -> None:
    from tokenizers import AddedToken

    tokens = [AddedToken(token, special=True, normalized=False) for token in additions.tokens]
    tokenizer.add_tokens(tokens, special_tokens=True)
    if additions.eos and additions.eos != tokenizer.eos_token:
        # Trainers pad with the EOS if there is no pad token, and some then take the loss off every stop token.
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.eos_token = additions.eos


def _adds_no_step(tokenizer: Any, backend: Any) -> bool:
    """Whether the backend alone gives the ids of the class around it."""
    return all(
        backend.encode(probe, add_special_tokens=False).ids == tokenizer.encode(probe, add_special_tokens=False)
        for probe in PROBES
    )


def _layer_types(config: Json) -> list[str]:
    listed = config.get("layer_types")
    if isinstance(listed, list) and listed:
        return sorted(set(map(str, listed)))
    keys = [key for key, value in config.items() if value]
    return [kind for kind, pattern in LAYERS_BY_KEY.items() if any(re.search(pattern, key) for key in keys)]


def _steps(step: Json | None) -> Iterator[Json]:
    if step:
        yield step
        for inner in step.get("normalizers", []) + step.get("pretokenizers", []):
            yield from _steps(inner)


def _cuts_before(added: list[Json]) -> list[str]:
    """The special tokens that are found whatever stands before them, and that take none of it."""
    inner_characters = {character for token in added for character in token["content"][1:]}
    return [
        token["content"]
        for token in added
        if token["special"]
        and not (token["lstrip"] or token["single_word"] or token["normalized"])
        and token["content"][0] not in inner_characters  # or another token could end inside this one
    ]


def _fast_refusal(pipeline: Json) -> str | None:
    if (kind := pipeline["model"]["type"]) != "BPE":
        return f"the tokenizer is a {kind} model"
    adds = False
    for step in (*_steps(pipeline["normalizer"]), *_steps(pipeline["pre_tokenizer"])):
        replaces_text = step["type"] == "Replace" and (step["pattern"], step["content"]) != ({"String": " "}, "▁")
        removes_text = step.get("behavior") == "Removed" and not step.get("invert")
        if step["type"] not in KEEPING or replaces_text or removes_text:
            return f"the tokenizer has a {step['type']} step"
        adds |= step["type"] == "Prepend" or step.get("add_prefix_space", False)
        adds |= step.get("prepend_scheme", "never") != "never"
    # A sum shows that characters were added or dropped, but not both.
    if adds and any(token["lstrip"] or token["rstrip"] for token in pipeline["added_tokens"]):
        return "the tokenizer both adds and strips spaces"
    return None


def _listed(config: Json, key: str) -> list:
    value = config.get(key)
    return [value] if isinstance(value, int | str) else value or []


def _context_length(config: Json, tokenizer_limit: float | None) -> int | None:
    length = _first_number(config, *CONTEXT_KEYS)
    if length is None:
        return int(tokenizer_limit) if tokenizer_limit and tokenizer_limit < NO_LIMIT else None
    # Scaled positions reach further, and not every config has that in its length already.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic"):
        trained = rope.get("original_max_position_embeddings") or length
        return max(length, int(trained * (rope.get("factor") or 1)))
    return length


def _first_number(config: Json, *keys: str) -> int | None:
    return next((config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0), None)
