"""packer.balance: read the lengths and the groups, plan, and then write the shards."""

import shlex
from dataclasses import asdict
from itertools import accumulate

from packer.arguments import options_of, takes
from packer.errors import PackerError
from packer.model import Json
from packer.options import Balance, Planning
from packer.plan.advice import WILL_FAIL, advice, would_save
from packer.plan.inputs import Epoch
from packer.plan.measures import Limits, figures_of, phase_starts
from packer.plan.planner import plan_epochs
from packer.plan.reading import read_samples, require_uncut
from packer.plan.resume import Past
from packer.plan.writing import write_shards
from packer.store.builds import parts_of
from packer.store.manifest import foreign_files, seal_of, write_manifest
from packer.store.shards import TRUE_LENGTHS, flags_of
from packer.store.staging import staging
from packer.store.tokenizer import read_facts
from packer.store.tokens import TokensFolder


@takes(Balance)
def balance(options: Balance) -> Json:
    """Do what `packer balance` does, and return what its `--json` prints.

    An argument that is None counts as left out. It then has its default, or with `from_step` the value that the
    present shards have.
    """
    return balance_folder(options)


def balance_folder(options: Balance, past: Past | None = None) -> Json:
    """A build gives the `past`, since the shards that ran are not beside its new tokens."""
    root, given = parts_of(options.dir)[0], {name: options.given.get(name) for name in options_of(Planning)}
    TokensFolder(root)  # says what is missing before staging can say what is in the way
    with staging(root, "balance") as stage:
        tokens = TokensFolder(root)
        foreign_files(root / "shards")  # raises if the folder is not packer's
        if past is None and options.from_step is not None:
            past = Past(tokens, options.from_step)
        carried_over = past.carried_over(given) if past else {}
        facts = read_facts(tokens.tokenizer_path)
        settings = Planning.checked(**given | carried_over)
        settings.hidden_size = settings.hidden_size or facts.hidden_size
        _require_suitable(tokens, settings)
        stated = asdict(settings)

        lengths = tokens.sizes()[0]
        samples = read_samples(tokens, lengths, stated)
        to_plan = past.epochs_left(stated) if past else [Epoch(number) for number in range(settings.epochs)]
        plan, steps = plan_epochs(samples, settings, to_plan)
        figures = figures_of(plan, lengths, stated, tokens.image_work)
        # Only a kept field beside the group's own can be a reward. A run that is under way may go on.
        if samples.groups and len(tokens.kept) > 1 and not past:
            require_uncut(tokens, samples.groups, plan.samples)
        warnings = past.warnings(plan, stated) if past else []

        unsaved = would_save(plan, tokens) if not settings.share_prefixes and settings.pad_to == 1 else None

        later_starts = [(settings.from_step or 0) + count for count in accumulate(steps[:-1])]
        starts = {
            "epoch_starts": (past.epoch_starts if past else [0]) + later_starts,
            "phase_starts": phase_starts(plan, samples.phases, settings.from_step or 0),
        }
        (stage.new / "shards").mkdir()
        body = {
            "settings": stated,
            "tokens_fingerprint": tokens.fingerprint,
            "tokens_seal": seal_of(tokens.path),
            "task": tokens.task,
            "kept_fields": tokens.kept,
            "weighted": tokens.is_weighted,
            "images": {"files": tokens.image_files, "options": tokens.manifest["settings"]["image_options"]}
            if tokens.image_files
            else None,
            "pad_id": facts.pad_id,
            "architecture": tokens.architecture and tokens.architecture._asdict(),
            "counts": figures,
            "files": write_shards(plan, tokens, settings, past.is_trained if past else None, stage, options),
            "dropped": {reason: ids.tolist() for reason, ids in plan.dropped.items()},
            **starts,
            "resumed": past and past.manifest_entry(),
        }
        write_manifest(stage.new / "shards", "shards", body)
        stage.publish()

        # Only now, since a command that the advice names will start from the new shards.
        if breaches := Limits().breaches(figures, stated):
            way_out = advice(tokens, samples, stated, figures, Limits())
            warnings.append(f"{WILL_FAIL}: {', and '.join(breaches.values())}. {way_out}")
    resumed = past and {
        "epoch": past.epoch,
        "trained_samples": int(past.is_trained.sum()),
        "carried_over": shlex.join(flags_of(carried_over)),
    }
    return {
        "out": str(root / "shards"),
        "settings": stated,
        **figures,
        **starts,
        "resumed": resumed,
        "would_save_percent": unsaved,
        "warnings": warnings,
    }


def _require_suitable(tokens: TokensFolder, settings: Planning) -> None:
    if settings.pad_to > 1 and TRUE_LENGTHS in tokens.kept:
        raise PackerError(
            f"--pad-to writes a column `{TRUE_LENGTHS}`, and {tokens.path} has a kept field of that name.",
            "Tokenize again without that field in --keep, or rename it in the data.",
        )
    if settings.epochs > 1 and tokens.phases() is not None:
        raise PackerError(
            f"--epochs {settings.epochs}: {tokens.path} has phases, which run once.",
            "For a longer run, give the recipe more `tokens` and its sources a higher `repeat`.",
        )
    if settings.cost == "flops" and not settings.hidden_size:
        raise PackerError(
            f"--cost flops needs the model's hidden size, and {tokens.manifest['settings']['tokenizer']} has no "
            "config that gives it.",
            "Pass --hidden-size.",
        )
