"""Store where the samples teach the model to stop, and make tokenizer/ speak and stop as they do.

This comes after the samples are written, and so cannot change their ids. It edits JSON, since transformers takes
seconds to import.
"""

import json
from pathlib import Path

from packer.encode.templates import Templates, builtin_template
from packer.model import MOSS_FIELDS, Json
from packer.store.manifest import MANIFEST, describe_files, fingerprint, read_manifest, write_manifest
from packer.store.stops import Endings, endings_of, model_needs, stop_tokens_of_model
from packer.store.tokenizer import GENERATION_CONFIG
from packer.store.tokens import TokensFolder
from packer.tokenizing.job import Job
from packer.tokenizing.markers import stop_token_of


def prepare_for_serving(root: Path, job: Job, endings: Endings | None = None) -> Json:
    """`root` is an output folder that is not yet published. Returns what the model's own config needs."""
    tokens = TokensFolder(root)
    folder, facts = tokens.tokenizer_path, tokens.vocabulary.facts
    stops, has_answers = endings or endings_of(tokens)
    templates, marks, stop = facts.templates, {}, None
    if job.settings.chat_template == "moss" or "moss" in tokens.manifest["counts"].get("markup", ()):
        # Every turn has commands and results, and the model writes on through empty ones.
        *passed, stop = (field.marker for field in MOSS_FIELDS)
        stops = sorted({*stops, stop} - set(passed))
        templates = builtin_template("moss", facts.bos)
    missing = [token for token in stops if token in facts.added and token not in stop_tokens_of_model(facts)]
    if has_answers and not stop:
        templates = job.templates
        stop = stop_token_of(job.compiled(facts)[0], facts) if missing else None

    eos = facts.named_tokens.get("eos_token", "")
    if stop in missing and stop != eos:
        # Trainers pad with the EOS if there is no pad token, and some then take the loss off every stop token.
        marks = {"eos_token": stop, "pad_token": facts.named_tokens.get("pad_token") or eos or None}
        templates = {name: _with_eos(source, eos) for name, source in templates.items()}
    config = marks if templates == facts.templates else marks | {"chat_template": _as_stored(templates)}
    for name, changes in (("tokenizer_config.json", config), ("special_tokens_map.json", marks)):
        if (folder / name).exists():
            _update(folder / name, changes)
    tokens.manifest["stops"] = stops
    needs = model_needs(tokens)
    _update(folder / GENERATION_CONFIG, needs["generation_config"])

    manifest = read_manifest(folder)
    (folder / MANIFEST).unlink()
    manifest = write_manifest(folder, "tokenizer", manifest | {"files": describe_files(folder)})
    write_manifest(tokens.path, "tokens", tokens.manifest | {"tokenizer_fingerprint": fingerprint(manifest)})
    return needs


def _with_eos(source: str, eos: str) -> str:
    """A template that writes the EOS, as Phi's does at the very end, goes on writing the one that was trained."""
    opening = f"{{%- set eos_token = {json.dumps(eos, ensure_ascii=False)} %}}\n"
    return opening + source if "eos_token" in source else source


def _as_stored(templates: Templates) -> str | list[Json]:
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": source} for name, source in templates.items()]


def _update(path: Path, changes: Json) -> None:
    if changes:
        present = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(present | changes, indent=2) + "\n")
