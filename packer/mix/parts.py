"""OUT/train and OUT/validation: balance them, check the first, and put both in place at once."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from packer.audit.check import check_rules
from packer.audit.find.findings import PRETOKENIZED
from packer.errors import PackerError, plural
from packer.mix.choose import Fates
from packer.mix.recipe import Recipe
from packer.mix.sources import Run
from packer.model import AS_GIVEN, Json
from packer.options import Balance
from packer.plan.advice import WILL_FAIL
from packer.plan.balance import balance_folder
from packer.plan.resume import Past
from packer.store.disk import remove_if_empty, require_no_link
from packer.store.manifest import MANIFEST, PARTS, fingerprint, foreign_files, in_the_way, read_manifest, verify
from packer.store.staging import OUTPUTS, Stage, staging
from packer.store.tokens import REJECTED
from packer.tokenizing import require_ours
from packer.warning_table import COMPARING, NEED_THE_TEXT
from packer.workers import in_parallel

FOLDERS = [name for name in OUTPUTS if name != REJECTED]


def require_free(root: Path, parts: Iterable[str], recipe: Recipe) -> None:
    """Fail if a file of the user's, or the plan of a run that is under way, stands where one of these parts will."""
    if (root / "tokens" / MANIFEST).exists():
        raise PackerError(
            f"{root}: holds the output of `packer tokenize`, which other commands would read in place of this build.",
            f"Name another folder with --out, or remove {root / 'tokens'} and {root / 'shards'}.",
        )
    for part in PARTS:
        require_no_link(root / part, f"Remove {root / part}, or write elsewhere.")
    _clear_emptied(root / "validation")
    for part in parts:
        if (root / part).is_file():
            raise in_the_way(root / part)
        foreign_files(root / part / "shards")  # raises if the folder is not packer's
        require_ours(root / part)
    shards, step = root / "train" / "shards", None
    with suppress(PackerError):  # a plan that is missing or damaged is no loss
        step = read_manifest(shards)["settings"]["from_step"]
    if step and "from_step" not in recipe.balance:
        raise PackerError(
            f"{shards}: holds the rest of a run, from step {step}, and this build would plan a new run in its place.",
            f"To go on with that run, give `from_step` and its `dp` under `balance`. To start a new one, write to "
            f"another folder or remove {shards}.",
        )


def balance_train(run: Run, past: Past | None) -> Json:
    with run.recipe.at("balance"):
        return _balance(run, "train", run.recipe.balance, past)


def balance_validation(run: Run, of_train: Json) -> Json:
    """It has the settings of the training part, but is read whole, each time."""
    settings = of_train | {"epochs": None, "from_step": None, "drop_last": False}
    with run.recipe.at("balance"):
        try:
            return _balance(run, "validation", settings)
        except PackerError as error:
            if isinstance(error.__cause__, OSError):
                raise
            figures = _balance(run, "validation", settings | {"dp": 1})
            figures["warnings"].append(
                f"the validation part cannot be balanced as the recipe says, so it has one shard with all its samples. "
                f"{error.args[0]} Raise `validation` to get a shard for each rank."
            )
            return figures


def _balance(run: Run, part: str, settings: Json, past: Past | None = None) -> Json:
    """Returns the figures of the plan."""
    run.progress(f"balancing {part}", None)
    folder, published = run.stage.new / part, run.stage.root / part
    options = Balance.checked(dir=folder, **settings, workers=run.pool.count, ray=run.pool.ray)
    try:
        figures = balance_folder(options, past)
    except PackerError as error:
        raise type(error)(*(text.replace(str(folder), str(published)) for text in error.args)) from error.__cause__
    # The check says so itself, and only of the training part.
    figures["warnings"] = [text for text in figures["warnings"] if not text.startswith(WILL_FAIL)]
    del figures["out"]
    return figures


def check_train(run: Run, fates: Fates) -> list[Json]:
    """The failures of `packer check`. Those of `fail_on` come from the records, which saves reading all text again."""
    run.progress("checking train", None)
    folder, records, is_trained = run.stage.new / "train", fates.records, fates.times > 0
    has_ids = AS_GIVEN in read_manifest(folder / "tokens")["counts"]["train_on"]
    details = []
    for name in run.recipe.gates.fail_on:
        has_it = records.earlier(name, is_trained) >= 0 if name in COMPARING else is_trained & records.have(name)
        if count := int(has_it.sum()):
            details.append(
                f"{plural(count, 'record')} {'has' if count == 1 else 'have'} the warning {name}, such as "
                f"{records.first(has_it)}. Fix the cause, or add {name} to `drop`."
            )
        if has_ids and name in NEED_THE_TEXT:  # a gate that could not look has not been passed
            details.append(f"{name} could not be checked in every source. {PRETOKENIZED} Or take it out of `fail_on`.")
    of_gates = [{"file": str(folder / "tokens"), "rule": "fail_on", "detail": detail} for detail in details]
    return check_rules(folder, run.recipe.gates).failures + of_gates


def publish(stage: Stage, recipe: Recipe) -> None:
    """Only packer's own names are replaced, so an export or a report in a part stays."""
    if _folders(stage.root / "validation") and not (stage.new / "validation").exists():
        # The earlier part would hold questions that are now trained on, so it is replaced by nothing.
        for name in FOLDERS:
            (stage.new / "validation" / name).mkdir(parents=True)
        (stage.new / "validation" / REJECTED).touch()
    parts = [part for part in PARTS if (stage.new / part).exists()]
    require_free(stage.root, parts, recipe)
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(staging(stage.root / part, "build"))  # keeps `packer balance` out meanwhile
        stage.publish()
    _clear_emptied(stage.root / "validation")


def _clear_emptied(part: Path) -> None:
    """Remove a part that was replaced by nothing. A folder that holds a file of the user's stays."""
    with suppress(OSError):
        if not ((part / REJECTED).stat().st_size or _folders(part)):
            (part / REJECTED).unlink()
            for name in (*FOLDERS, ""):
                remove_if_empty(part / name)


def manifests(root: Path) -> dict[Path, Json]:
    """Of all that a build writes. They hold the checksums of the rest."""
    return {folder: read_manifest(folder) for part in PARTS for folder in _folders(root / part)}


def is_whole(root: Path, of_manifests: str) -> bool:
    """Whether the output's manifests have this fingerprint, and its files are just those that they list."""
    try:
        found = manifests(root)
        if fingerprint(list(found.values())) != of_manifests:
            return False
        for folder, manifest in found.items():
            in_parallel(partial(verify, folder), manifest["files"])
            if folder.name == "tokens":
                verify(folder.parent, {"name": REJECTED, "checksum": manifest["rejected_checksum"]})
        return not any(path.suffix == ".arrow" for folder in found for path in foreign_files(folder))
    except PackerError:
        return False


def _folders(part: Path) -> list[Path]:
    return [part / name for name in FOLDERS if (part / name / MANIFEST).exists()]
