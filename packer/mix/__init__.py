"""packer.build: from a recipe to a checked training part and a validation part. `_stages` is the whole flow.

The workers read text: they tokenize each source, and measure each of its samples. Both results are cached. This process
then decides from a few numbers a record what becomes of it, and the workers copy the chosen ones.
"""

import json
from pathlib import Path

from packer import options
from packer.arguments import takes
from packer.mix.cache import Cache
from packer.mix.choose import Fates
from packer.mix.contamination import find_test_set, read_questions
from packer.mix.measure import measure
from packer.mix.parts import balance_part, check_train, is_unchanged, output_fingerprint, publish, require_free
from packer.mix.recipe import Recipe
from packer.mix.records import Records
from packer.mix.resume import begun_in, past_of, trained_before_change
from packer.mix.sources import Found, Progress, Run, cache_key, find, shared_job, tokenize_source
from packer.mix.summary import by_source, result_of
from packer.mix.write import made_from, manifest_body, trained_already, write_part
from packer.model import Json
from packer.store.builds import map_texts
from packer.store.manifest import PARTS, fingerprint
from packer.store.staging import staging
from packer.store.tokens import TokensFolder
from packer.store.upload import uploading
from packer.tokenizing.job import Job
from packer.urls import is_url, shown
from packer.workers import Workers


@takes(options.Build)
def build(asked: options.Build) -> Json:
    """Do what `packer build` does, and return what its `--json` prints. A failed check has `"ok": False`."""
    recipe, progress = Recipe(asked.recipe), asked.progress or (lambda *_: None)
    recipe.own_texts.add(asked.out)
    with recipe.errors_in_keys():
        if is_url(asked.out):
            result = _build_and_upload(recipe, asked, progress)
        else:
            result = _build(recipe, asked, progress, Path(asked.out))
    failures = [failure | {"detail": recipe.in_keys(failure["detail"])} for failure in result["failures"]]
    texts = {key: [recipe.in_keys(text) for text in result[key]] for key in ("warnings", "model_needs")}
    return result | texts | {"failures": failures}


def _build_and_upload(recipe: Recipe, asked: options.Build, progress: Progress) -> Json:
    with uploading(asked.out, "build") as local:
        result = _build(recipe, asked, progress, local)
        progress("uploading", None)
    name = shown(asked.out).rstrip("/")
    # The local folder may be up to date because an earlier upload broke, but the URL was not.
    return map_texts(result, lambda text: text.replace(str(local), name)) | {"up_to_date": False}


def _build(recipe: Recipe, asked: options.Build, progress: Progress, root: Path) -> Json:
    with staging(root, "build") as stage, Workers(asked.workers, asked.ray) as pool:
        result = _build_if_changed(Run(recipe, stage, pool, progress), asked.trust_remote_code)
    return {"out": str(root), **result, "cache": str(Cache().path)}


def _build_if_changed(run: Run, trust_remote_code: bool) -> Json:
    """Nothing is written if the output is still what the same recipe made of the same input."""
    recipe, stage, cache = run.recipe, run.stage, Cache()
    # All the input is found first, so that a wrong name is reported before any work.
    require_free(stage.root, PARTS if recipe.validation else PARTS[:1], recipe)
    found = {
        source.name: find(run, ("sources", source.name, "path"), source.keys.path, source.settings)
        for source in recipe.sources
    }
    test_sets = [find_test_set(run, number) for number in range(len(recipe.test_sets))]
    job = shared_job(recipe, trust_remote_code, stage.scratch / "tokenizer")

    source_keys = [cache_key(job, its) for its in found.values()]
    text = json.dumps(recipe.document)  # since the order of the sources counts
    key = fingerprint([text, source_keys, [its.fingerprint for its in test_sets], str(stage.root)])
    earlier = cache.read_note(key)
    if earlier and is_unchanged(stage.root, earlier["output"]):
        for source_key in source_keys:
            cache.touch(source_key)
        sources = {name: figures | {"reused": True} for name, figures in earlier["result"]["sources"].items()}
        return earlier["result"] | {"sources": sources, "up_to_date": True}

    with run.pool.staying_connected():
        result = _stages(run, job, found, test_sets)
    result = map_texts(result, lambda text: text.replace(str(stage.new), str(stage.root)))
    output = output_fingerprint(stage.new)
    publish(stage, recipe)
    if not result["image_files"]:  # which may change while the key stays
        cache.write_note(key, {"output": output, "result": result})
    return result


def _stages(run: Run, job: Job, found: dict[str, Found], test_sets: list[Found]) -> Json:
    recipe = run.recipe
    past = past_of(recipe, run.stage.root / "train")
    questions = read_questions(recipe, test_sets)
    sources = [tokenize_source(run, job, name, its) for name, its in found.items()]
    measured = [path for source in sources for path in measure(run, job, source, questions)]

    run.progress("mixing", None)
    origin = made_from(recipe, sources, test_sets)
    begun = begun_in(past, recipe, sources, origin) if past else None
    fates = Fates(run, Records(run, job, sources, measured), questions.places, begun)
    fates.filter()
    fates.drop()
    fates.decontaminate()
    fates.hold_out()
    fates.mix()

    figures = by_source(fates)
    body = manifest_body(job, sources, figures) | origin
    serving = write_part(run, job, "train", fates, body)
    if past and (
        fates.targets or TokensFolder(run.stage.new / "train").fingerprint != past.shards.manifest["tokens_fingerprint"]
    ):
        trained_before_change(past, recipe)
        past.remix(trained_already(fates))
    plans = {"train": balance_part(run, "train", past=past)}
    if fates.held_out.any():
        write_part(run, job, "validation", fates, body)
        plans["validation"] = balance_part(run, "validation", plans["train"])
    failures = check_train(run, fates)

    return result_of(run, fates, figures, plans, failures, questions.warnings) | serving
