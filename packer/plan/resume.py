"""--from-step: what the present shards had trained before a step, and what is left to plan.

If a step is to have as many samples as before, it keeps the very same, since it takes the next samples of the seed's
shuffle. Only the short last two steps of an epoch depend on the ranks, so they are drawn for the run's first --dp.
"""

from bisect import bisect_right

import numpy as np

from packer.arrays import common_length
from packer.errors import PackerError, UsageError, plural
from packer.model import Json, Plan
from packer.plan.inputs import Epoch
from packer.store.manifest import read_manifest
from packer.store.shards import BUILD_AGAIN, CAPS, ShardsFolder, balance_commands, flags_of, steps_of
from packer.store.tokens import TokensFolder


class Past:
    """A run on the shards in `tokens.root`, stopped before `step`."""

    def __init__(self, tokens: TokensFolder, step: int) -> None:
        self.shards = shards = _present_shards(tokens, step)
        self.step = step
        self._count, self._is_remixed = len(tokens), False
        self._schedule = _schedule(shards.plan(), shards.first_step, self._count)
        edges = [*shards.epoch_starts, shards.end_step]
        # The rest of the first epoch may have been dropped whole. Then no step is in it, but it is not over.
        self.epoch = shards.first_epoch if step == shards.first_step else bisect_right(edges, step) - 1
        self.epoch_starts = edges[: self.epoch + 1]
        self.is_trained = self._trained()
        # The settings that the run trained under. A plan that starts at this very step has not run.
        self._ran = next(settings for settings in reversed(shards.history) if settings["from_step"] != step)

    def trained_in_run(self) -> np.ndarray:
        """Of each sample, whether a run of one epoch has trained it. A new mixture goes on in that epoch."""
        self.epoch, self.epoch_starts = 0, [0]
        return self._trained()

    def remix(self, is_trained: np.ndarray) -> None:
        """Go on with other tokens, which hold all that the run has trained."""
        self.is_trained, self._is_remixed = is_trained, True

    def carried_over(self, given: Json) -> Json:
        """The present settings that stay, since the user left them out. The two caps go as one."""
        present = self.shards.settings
        if given["group_by"] not in (None, present["group_by"]):
            had = f"--group-by {present['group_by']}" if present["group_by"] else "no groups"
            raise UsageError(
                f"--group-by {given['group_by']}: the run has {had}, so some of these groups may be half trained.",
                "Leave out --group-by.",
            )
        unsaid = [name for name, value in given.items() if value is None]
        if any(given[cap] for cap in CAPS):
            unsaid = [name for name in unsaid if name not in CAPS]
        return {name: present[name] for name in unsaid}

    def epochs_left(self, settings: Json) -> list[Epoch]:
        if self.epoch >= settings["epochs"]:
            raise PackerError(
                f"--from-step {self.step} leaves nothing to plan: by then the run has finished "
                f"{plural(self.epoch, 'epoch')}, and --epochs is {settings['epochs']}.",
                f"To train on, pass --epochs {self.epoch + 1} or more. It counts from the start of the run.",
            )
        first_dp = next((earlier["dp"] for earlier in self.shards.history if _keeps_steps(earlier, settings)), None)
        first = Epoch(self.epoch, self.is_trained if self.is_trained.any() else None, first_dp)
        return [first, *(Epoch(number, None, first_dp) for number in range(self.epoch + 1, settings["epochs"]))]

    def warnings(self, plan: Plan, settings: Json) -> list[str]:
        """What changes for the optimizer or for memory, though the user may not have meant it."""
        ran, warnings = self._ran, []
        for cap in CAPS:
            if ran[cap] and not settings[cap]:
                flag = " ".join(flags_of({cap: ran[cap]}))
                warnings.append(
                    f"the run had {flag}, and the new plan has not. To keep it, run this command again with both caps."
                )
        before, now = _global_batch(ran), _global_batch(settings)
        if before and now and before != now:
            batch_size, rest = divmod(before, settings["dp"])
            caps = " ".join(flags_of({"batch_size": batch_size, "max_tokens": settings["max_tokens"]}))
            remedy = "" if rest else f" To keep that, run this command again with {caps}."
            warnings.append(f"a step now has {plural(now, 'sample')} over all ranks, where it had {before:,}.{remedy}")
        elif _keeps_steps(ran, settings) and (step := self._first_changed_step(plan)) is not None:
            warnings.append(
                f"step {step} holds other samples than it did, and later ones may too. That happens if the new ranks "
                "cannot split the short last steps of an epoch as they were. An epoch still trains each sample once."
            )
        return warnings

    def manifest_entry(self) -> Json:
        shards = self.shards
        # A plan that was replaced before it ran a step leaves the run where the plans before it did.
        before = shards.continues if self.step == shards.first_step else []
        return {
            "epoch": self.epoch,
            "trained_tokens": self._trained_tokens(),
            "continues": [*before, shards.fingerprint],
            "earlier_settings": shards.history,
            "remixed": self._is_remixed or shards.resumed.get("remixed", False),
        }

    def _trained(self) -> np.ndarray:
        """Of each sample, whether the epoch that the run is in has trained it."""
        shards, count = self.shards, self._count
        is_trained = shards.trained_before(count) if self.epoch == shards.first_epoch else np.zeros(count, bool)
        start, end = np.searchsorted(self._schedule, [self.epoch_starts[-1] * count, self.step * count])
        is_trained[self._schedule[start:end] % count] = True
        return is_trained

    def _trained_tokens(self) -> int:
        """Those of the epoch so far, as the rows state them. `check` holds the trained samples against it."""
        shards, rows = self.shards, self.shards.batches(0)
        before = shards.resumed["trained_tokens"] if self.epoch == shards.first_epoch else 0
        steps, first_rows = np.unique(steps_of(rows), return_index=True)
        by_step = np.concatenate([shards.step_trained_tokens(batch) for batch in rows])[first_rows]
        return before + int(by_step[(self.epoch_starts[-1] <= steps) & (steps < self.step)].sum())

    def _first_changed_step(self, plan: Plan) -> int | None:
        """Against the present shards, if they are those that ran."""
        if self._is_remixed or self._ran is not self.shards.settings or self.step == self.shards.end_step:
            return None
        before = self._schedule[np.searchsorted(self._schedule, self.step * self._count) :]
        now = _schedule(plan, self.step, self._count)
        same = common_length(before, now)
        return int(min(before[same], now[same])) // self._count if same < min(len(before), len(now)) else None


def _schedule(plan: Plan, first_step: int, count: int) -> np.ndarray:
    """For each sample of each step, `step * count + sample`, in order."""
    return np.sort((first_step + plan.parts() // len(plan.row_sizes)) * count + plan.samples)


def _keeps_steps(before: Json, now: Json) -> bool:
    """Whether a plan with the settings `now` is to keep the samples of each step."""
    is_alike = all(now[name] == before[name] for name in ("seed", "drop_last"))
    return is_alike and bool(now["batch_size"]) and _global_batch(now) == _global_batch(before)


def _global_batch(settings: Json) -> int | None:
    return settings["batch_size"] and settings["batch_size"] * settings["dp"]


def _present_shards(tokens: TokensFolder, step: int) -> ShardsFolder:
    root = tokens.root
    if not (root / "shards").exists():
        raise PackerError(
            f"--from-step needs the shards that the run trained on, and {root} has none.",
            "Copy them there, or make them again: the same tokens and the same `packer balance` command give the "
            "same shards.",
        )
    if read_manifest(root / "shards")["tokens_fingerprint"] != tokens.fingerprint:
        raise PackerError(
            f"{tokens.path} has changed since {root / 'shards'} was made, so packer cannot tell which of its samples "
            "were trained.",
            "Make the tokens again from the run's own data and options, or leave out --from-step to start a new run.",
        )
    shards = ShardsFolder(root)
    if step > shards.end_step:
        raise PackerError(
            f"--from-step {step} is past the end of {shards.path}, whose last step is {shards.end_step - 1}.",
            "Pass the number of optimizer steps that the run has finished. A run that repeats these shards with "
            "`set_epoch` or in a trainer cannot be continued after its first pass; plan its epochs with --epochs.",
        )
    if step < shards.first_step:
        up_to_step = [settings for settings in shards.history if (settings["from_step"] or 0) <= step]
        again = f"Make the shards that held step {step} again with `{balance_commands(root, up_to_step)}`"
        raise PackerError(
            f"--from-step {step} is before {shards.path}, whose first step is {shards.first_step}.",
            f"{BUILD_AGAIN if shards.resumed.get('remixed') else again}, and then repeat this command.",
        )
    return shards
