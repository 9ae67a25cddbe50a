"""OUT/train and OUT/validation: balance them, check the first, and put both in place at once."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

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
from packer.store.disk import require_no_link
from packer.store.manifest import MANIFEST, PARTS, fingerprint, foreign_files, in_the_way, read_manifest, verify
from packer.store.staging import OUTPUTS, Stage, staging
from packer.store.tokens import REJECTED, TokensFolder
from packer.tokenizing import require_ours
from packer.warning_table import COMPARING, NEED_THE_TEXT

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
    shards = root / "train" / "shards"
    if "from_step" not in recipe.balance and (step := _first_step(shards)):
        raise PackerError(
            f"{shards}: holds the rest of a run, from step {step}, and this build would plan a new run in its place.",
            f"To go on with that run, give `from_step` and its `dp` under `balance`. To start a new one, write to "
            f"another folder or remove {shards}.",
        )


def _first_step(shards: Path) -> int | None:
    with suppress(PackerError):  # a plan that is missing or damaged is no loss
        return read_manifest(shards)["settings"]["from_step"]
    return None


def balance_part(run: Run, part: str, train: Json | None = None, past: Past | None = None) -> Json:
    """Returns the figures of the plan.

    The validation part follows `train`, the plan of the training part. If it is too small for those ranks, it is
    planned for one.
    """
    run.progress(f"balancing {part}", None)
    recipe, pool, folder, published = run.recipe, run.pool, run.stage.new / part, run.stage.root / part
    # A validation part is read whole, each time.
    flags = train["settings"] | {"epochs": None, "from_step": None} if train else recipe.balance

    def planned(**changes: Any) -> Json:
        figures = balance_folder(Balance.checked(dir=folder, **flags | changes, workers=pool.count, ray=pool.ray), past)
        # The check says so itself, and only of the training part.
        figures["warnings"] = [text for text in figures["warnings"] if not text.startswith(WILL_FAIL)]
        del figures["out"]
        return figures

    with recipe.at("balance"):
        try:
            return planned()
        except PackerError as error:
            if part == "train" or isinstance(error.__cause__, OSError):
                raise type(error)(
                    *(text.replace(str(folder), str(published)) for text in error.args)
                ) from error.__cause__
            figures = planned(dp=1, drop_last=False)
            figures["warnings"].append(
                f"the validation part cannot be balanced as the recipe says, so it has one shard with all its samples. "
                f"{error.args[0]} Raise `validation` to get a shard for each rank."
            )
            return figures


def check_train(run: Run, fates: Fates) -> list[Json]:
    """The failures of `packer check`. Those of `fail_on` come from the records, which saves reading all text again."""
    run.progress("checking train", None)
    folder, records, is_trained = run.stage.new / "train", fates.records, fates.times > 0
    failures = list(check_rules(folder, run.recipe.gates).failures)
    details = []
    for name in run.recipe.fail_on:
        has_it = records.earlier(name, is_trained) >= 0 if name in COMPARING else is_trained & records.have(name)
        if count := int(has_it.sum()):
            details.append(
                f"{plural(count, 'record')} {'has' if count == 1 else 'have'} the warning {name}, such as "
                f"{records.first(has_it)}. Fix the cause, or add {name} to `drop`."
            )
    if AS_GIVEN in TokensFolder(folder).manifest["counts"]["train_on"]:
        # A gate that could not look has not been passed.
        details += [
            f"{name} could not be checked in every source. {PRETOKENIZED} Or take {name} out of `fail_on`."
            for name in run.recipe.fail_on
            if name in NEED_THE_TEXT
        ]
    return failures + [{"file": str(folder / "tokens"), "rule": "fail_on", "detail": detail} for detail in details]


def publish(stage: Stage, recipe: Recipe) -> None:
    """Only packer's own names are replaced, so an export or a report in a part stays."""
    if _manifests(stage.root / "validation") and not (stage.new / "validation").exists():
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
        if (part / REJECTED).stat().st_size or _manifests(part):
            return
        (part / REJECTED).unlink()
        for name in (*FOLDERS, ""):
            with suppress(OSError):
                (part / name).rmdir()


def output_fingerprint(root: Path) -> str:
    """Of all that a build writes. The manifests hold the checksums of the rest."""
    return fingerprint([read_manifest(folder) for folder in _folders(root)])


def is_unchanged(root: Path, expected: str) -> bool:
    try:
        if output_fingerprint(root) != expected:
            return False
        for folder in _folders(root):
            manifest = read_manifest(folder)
            for file in manifest["files"]:
                verify(folder, file)
            if folder.name == "tokens":
                verify(folder.parent, {"name": REJECTED, "checksum": manifest["rejected_checksum"]})
            if len(list(folder.glob("*.arrow"))) != sum(file["name"].endswith(".arrow") for file in manifest["files"]):
                return False  # the check would now fail
    except PackerError:
        return False
    return True


def _folders(root: Path) -> list[Path]:
    return [path.parent for part in PARTS for path in _manifests(root / part)]


def _manifests(part: Path) -> list[Path]:
    return [path for name in FOLDERS if (path := part / name / MANIFEST).exists()]
