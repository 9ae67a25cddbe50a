"""packer.build: from a recipe to a checked training part and a validation part. `_stages` is the whole flow.

The workers read text: they tokenize each source, and measure each of its samples. Both results are cached. This process
then decides from a few numbers a record what becomes of it, and copies the chosen ones.
"""

import json
from dataclasses import replace
from pathlib import Path

from packer import options
from packer.arguments import takes
from packer.errors import PackerError
from packer.mix import cache
from packer.mix.choose import Fates
from packer.mix.contamination import TestSets
from packer.mix.parts import balance_train, balance_validation, check_train, is_whole, manifests, publish, require_free
from packer.mix.recipe import Recipe
from packer.mix.records import Records
from packer.mix.resume import begun_in, past_of, remix_if_changed
from packer.mix.sources import Found, Run, find, shared_job, tokenize_source
from packer.mix.summary import by_source, result_of
from packer.mix.write import made_from, manifest_body, write_part
from packer.model import Json
from packer.store.builds import map_texts
from packer.store.manifest import PARTS, fingerprint
from packer.store.staging import staging
from packer.store.upload import uploading
from packer.urls import is_url, shown
from packer.wording import error_in_keys
from packer.workers import Workers


@takes(options.Build)
def build(asked: options.Build) -> Json:
    """Do what `packer build` does, and return what its `--json` prints. A failed check has `"ok": False`."""
    try:
        recipe = Recipe(asked.recipe)
        if not is_url(asked.out):
            return _build(recipe, asked)
        with uploading(asked.out, "build") as local:
            result = _build(recipe, replace(asked, out=str(local)))
            if asked.progress:
                asked.progress("uploading", None)
    except PackerError as error:
        raise error_in_keys(error) from error.__cause__
    # The local folder may be up to date because an earlier upload broke, but the URL was not.
    result["up_to_date"] = False
    return map_texts(result, lambda text: text.replace(str(local), shown(asked.out).rstrip("/")))


def _build(recipe: Recipe, asked: options.Build) -> Json:
    """Nothing is written if the output is still what the same recipe made of the same input."""
    root = Path(asked.out)
    with staging(root, "build") as stage, Workers(asked.workers, asked.ray) as pool:
        # All the input is found first, so that a wrong name is reported before any work.
        require_free(root, PARTS if recipe.validation else PARTS[:1], recipe)
        sources = [find(recipe, wanted, stage.scratch) for wanted in recipe.inputs]
        test_sets = [find(recipe, wanted, stage.scratch) for wanted in recipe.test_sets]
        job = shared_job(recipe, asked.trust_remote_code, stage.scratch / "tokenizer")

        text = json.dumps(recipe.document)  # since the order of the sources counts
        key = fingerprint([text, [found.key(job) for found in sources + test_sets], str(root)])
        earlier = cache.fetch(key, stage.scratch / "earlier")
        if earlier and is_whole(root, earlier["output"]):
            for figures in earlier["result"]["sources"].values():
                figures["reused"] = True
            return earlier["result"] | {"up_to_date": True}

        with pool.staying_connected():
            result = _stages(Run(recipe, job, stage, pool, asked.progress or (lambda *_: None)), sources, test_sets)
        result = map_texts(result, lambda text: text.replace(str(stage.new), str(root)))
        note = {"output": fingerprint(list(manifests(stage.new).values())), "result": result}
        publish(stage, recipe)
        if not result["image_files"]:  # which may change while the key stays
            cache.store(key, stage.scratch / "note", note)
        return result


def _stages(run: Run, found: list[Found], found_tests: list[Found]) -> Json:
    recipe = run.recipe
    past = past_of(recipe, run.stage.root / "train")
    test_sets = TestSets(recipe, found_tests)
    sources = [tokenize_source(run, name, its) for name, its in zip(recipe.sources, found, strict=True)]
    records = Records(run, sources, test_sets)

    run.progress("mixing", None)
    origin = made_from(recipe, found, found_tests)
    fates = Fates(run, records, begun_in(past, recipe, records, origin))
    fates.filter()
    fates.drop()
    fates.decontaminate()
    fates.hold_out()
    fates.mix()

    figures = by_source(fates)
    body = manifest_body(run, sources, figures) | origin
    serving = write_part(run, "train", fates, body)
    if past:
        remix_if_changed(past, run, fates.begun, records.copies(fates.ends))
    plans = {"train": balance_train(run, past)}
    if fates.held_out.any():
        write_part(run, "validation", fates, body)
        plans["validation"] = balance_validation(run, plans["train"]["settings"])
    return result_of(run, fates, figures, plans, check_train(run, fates), serving)
