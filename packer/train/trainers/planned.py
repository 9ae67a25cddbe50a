"""The Trainer of transformers on a plan. The trainers of TRL build on it.

A loss is a weighted mean over terms: trained tokens, pairs or labelled samples. The model runs once on a row, and then
the weighted sum can be taken over any of the row's terms: all for the gradient, and one source's for the logs.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import datasets
import torch
import transformers
from accelerate.utils import gather_object

from packer.errors import PackerError, UsageError
from packer.store.builds import parts_of, place_of
from packer.train.loader import ShardDataset
from packer.train.rows import Row
from packer.train.trainers.data import Evaluation, Folder, Steps
from packer.train.trainers.settings import NEEDS_EXPORT, require_agreement, require_parallelism, require_served


class Means:
    """Weighted means by name, over all ranks."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, name: str, total: float, weight: float) -> None:
        self._sums[name][0] += total
        self._sums[name][1] += weight

    def take(self) -> dict[str, float]:
        joined = Means()
        for name, sums in gather_object(list(self._sums.items())):
            joined.add(name, *sums)
        self._sums.clear()
        return {name: total / weight for name, (total, weight) in sorted(joined._sums.items())}


# From the indexes of some terms to the weighted sum of their losses. It adds the trainer's other metrics to the Means.
SummedLoss = Callable[[torch.Tensor, Means], torch.Tensor]


class Trainer(transformers.Trainer):
    """For a causal language model. `train_dataset` is the path or URL of an output folder or of a build."""

    task = "sft"

    def __init__(self, *positional: Any, **named: Any) -> None:
        arguments = inspect.signature(super().__init__).bind(*positional, **named).arguments
        parts = parts_of(place_of("train_dataset", arguments.get("train_dataset")))
        train, *validation = (Folder(part, self.task) for part in parts)
        evaluated = arguments.get("eval_dataset") or next(iter(validation), None)
        require_served(arguments)
        require_agreement(arguments.get("args"), train.shards)
        if (given := arguments.get("processing_class")) is None:
            arguments["processing_class"] = train.tokenizer

        # TRL's constructors take nothing but a Dataset.
        placeholder = datasets.Dataset.from_dict({"input_ids": [[0]]})
        arguments.update(train_dataset=placeholder, eval_dataset=placeholder if evaluated else None)
        super().__init__(**arguments)
        require_parallelism(self)
        if given is None:
            train.require_models_tokenizer(self.model.name_or_path)
        elif template := getattr(train.tokenizer, "chat_template", None):
            given.chat_template = template  # it is saved with the model, which learns this one
        if self.model.can_generate():
            self.model.generation_config.update(**train.stops)

        self.train_dataset = self._checked(train)
        if isinstance(evaluated, dict):
            self.eval_dataset: Any = {name: self._to_evaluate(place) for name, place in evaluated.items()}
        elif evaluated:
            self.eval_dataset = self._to_evaluate(evaluated)
        self.rows_of = cache(self._fitted_rows)
        self._steps = Steps(self, train)
        self.add_callback(self._steps)
        self._train_means, self._eval_means, self._tokens = Means(), Means(), 0

    def _to_evaluate(self, given: Any) -> Folder:
        if isinstance(given, Folder):
            return self._checked(given)
        parts = parts_of(place := place_of("eval_dataset", given))
        if parts != [place] and len(parts) == 1:
            raise PackerError(
                f"eval_dataset {place}: is a build that has no validation part.",
                f"Give its recipe a `validation`. To evaluate on the training part all the same, name {parts[0]}.",
            )
        return self._checked(Folder(parts[-1], self.task))

    def _checked(self, folder: Folder) -> Folder:
        if self.processing_class is not None:
            folder.require_tokenizer(self.processing_class)
        folder.require_embedding(self.model, self.args.process_index)
        return folder

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """TRL would tokenize here."""
        return dataset

    def _fitted_rows(self, folder: Folder, rank: int, world_size: int) -> ShardDataset:
        """Not in the constructor, since the model runs here, and may not be on its device before training starts."""
        return ShardDataset(folder.dir, rank, world_size, model=self.model)

    def get_train_dataloader(self) -> Steps:
        return self._steps

    def get_resumed_dataloader(self, dataloader: Steps, *_: Any) -> Steps:
        return dataloader  # it starts at the trainer's step

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Evaluation:
        if eval_dataset is None:
            raise UsageError("there is no data to evaluate.", "Give the recipe a `validation`, or pass eval_dataset.")
        if isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        folder = eval_dataset if isinstance(eval_dataset, Folder) else self._to_evaluate(eval_dataset)
        return Evaluation(self, folder)

    def get_test_dataloader(self, *_: Any) -> None:
        raise UsageError("packer's trainers keep no logits, so they cannot predict.", f"Call evaluate. {NEEDS_EXPORT}")

    def set_initial_training_values(self, args: Any, dataloader: Steps) -> tuple[int, ...]:
        """The passes, the steps in one, the samples in one and in all, those in a step, the batches and the steps."""
        shards, samples = dataloader.dataset.shards, len(dataloader.dataset)
        require_agreement(args, shards)  # again, since the accelerator's config or the user may have changed them
        steps = args.max_steps if args.max_steps > 0 else shards.end_step
        a_step = samples / (shards.end_step - shards.first_step)
        return 1, shards.end_step, samples, round(a_step * steps), round(a_step), shards.end_step, steps

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs  # a row moves to the device as it runs

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        rows, accelerator = inputs["rows"], self.accelerator
        own_weight = torch.cat([self._terms(row)[1] for row in rows]).sum()
        # The mean and not the sum, since the ranks' gradients are averaged too.
        weight = accelerator.reduce(own_weight.to(accelerator.device), "mean")
        syncs_each = self.is_deepspeed_enabled or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        losses = []
        for row in rows:
            accelerator.sync_gradients = row.ends_step
            with nullcontext() if row.ends_step or syncs_each else accelerator.no_sync(model):
                losses.append(super().training_step(model, {"row": row}, weight))
        self._tokens += sum(int(row.layout.true_lengths.sum()) for row in rows)
        return accelerator.reduce(torch.stack(losses).sum(), "mean")  # or `train_loss` would be one rank's share

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = 1
    ) -> torch.Tensor:
        return self._row_loss(model, inputs["row"], self._train_means) / num_items_in_batch

    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[None, None, None]:
        row, means = inputs["row"], self._eval_means if inputs["counts"] else Means()
        with torch.no_grad():
            means.add("loss", self._row_loss(model, row, means).item(), self._terms(row)[1].sum().item())
        return None, None, None  # the trainer would take the mean of the rows' means

    def evaluation_loop(self, *positional: Any, metric_key_prefix: str = "eval", **named: Any) -> Any:
        output = super().evaluation_loop(*positional, metric_key_prefix=metric_key_prefix, **named)
        output.metrics.update({f"{metric_key_prefix}_{name}": mean for name, mean in self._eval_means.take().items()})
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._train_means.take(), num_tokens=sum(gather_object([self._tokens])))
        super().log(logs, start_time)

    def _row_loss(self, model: Any, row: Row, means: Means) -> torch.Tensor:
        """The weighted sum over the row's terms."""
        samples, weights = self._terms(row)
        summed = self._run(model, row)
        loss = summed(torch.arange(len(weights)), means)
        for source in set(row.sources):
            is_member = torch.tensor([name == source for name in row.sources])[samples]
            with torch.no_grad():
                own = loss if is_member.all() else summed(torch.where(is_member)[0], Means())
            means.add(f"loss/{source}", own.item(), weights[is_member].sum().item())
        return loss

    def _terms(self, row: Row) -> tuple[torch.Tensor, torch.Tensor]:
        """For each term, the index of its sample, and its weight."""
        return row.targets.samples, row.targets.weights

    def _run(self, model: Any, row: Row) -> SummedLoss:
        losses = row.token_losses(model)
        return lambda tokens, _: losses[tokens].sum()
