"""TRL's trainers. Their losses take a padded batch and call a model on it.

Here the model has run on the packed row already. The loss gets a batch that holds only masks, and in place of the model
a function that returns those results, with a line for each sample.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from packer.errors import PackerError
from packer.train.loader import ShardDataset
from packer.train.rows import Row, run
from packer.train.trainers.data import Folder
from packer.train.trainers.planned import Means, SummedLoss, Trainer

PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # from TRL's fused head
Results = dict[str, torch.Tensor]
MeanLoss = Callable[[torch.Tensor], tuple[torch.Tensor, dict[str, float]]]  # of these terms, with TRL's metrics


def _trls_loss(trainer: Any, batch: Results, **outputs: Any) -> tuple[torch.Tensor, dict[str, float]]:
    """It runs on a copy of the trainer that knows no other ranks, since their rows have other numbers of terms."""
    alone = copy.copy(trainer)
    alone.accelerator = SimpleNamespace(
        device=trainer.accelerator.device, parallelism_config=None, gather=torch.clone, gather_for_metrics=torch.clone
    )
    metrics: dict[str, list[float]] = defaultdict(list)
    alone._metrics = {"train": metrics, "eval": metrics}
    alone.precompute_ref_logps = True  # so it looks for them in the batch
    loss = super(Trainer, alone).compute_loss(lambda **_: SimpleNamespace(**outputs), batch)
    return loss, {name: values[0] for name, values in metrics.items() if name != "num_tokens"}


def _by_token(trainer: Any, model: Any, row: Row) -> tuple[Results, Any]:
    """The fused head's results for each trained token, and the auxiliary loss of a mixture of experts."""
    labels = torch.full_like(row.inputs["input_ids"], -100)
    labels.view(-1)[row.targets.places] = row.targets.ids
    extra = {"output_router_logits": True} if trainer.aux_loss_enabled and model is not trainer.ref_model else {}
    output = run(model, row.inputs | {"shift_labels": labels, "fused_lm_head": True} | extra)
    return {name: output[name].flatten()[row.targets.places] for name in PER_TOKEN if name in output}, output.aux_loss


def _in_lines(row: Row, values: torch.Tensor) -> torch.Tensor:
    """From a value for each trained token to a line for each sample, padded with zeros."""
    counts = row.targets.samples.bincount(minlength=len(row.sample_ids))
    return pad_sequence(values.split(counts.tolist()), batch_first=True)


class SFTTrainer(Trainer, trl.SFTTrainer):
    """TRL's SFTTrainer."""

    ref_model = None

    def _run(self, model: Any, row: Row) -> SummedLoss:
        """TRL's loss gives only a mean, and would have to be asked once for each weight that a token has."""
        results, aux_loss = _by_token(self, model, row)
        logprobs = results["log_probs"]
        losses = -logprobs * {"nll": 1, "dft": logprobs.detach().exp()}[self.args.loss_type]
        metrics = {"entropy": results["entropy"], "mean_token_accuracy": results["is_top1"]}
        if self.aux_loss_enabled:
            losses = losses + self.router_aux_loss_coef * aux_loss
            metrics["aux_loss"] = aux_loss.expand_as(losses)
        losses = losses * row.targets.weights.to(losses.device)

        def summed(tokens: torch.Tensor, means: Means) -> torch.Tensor:
            for name, values in metrics.items():
                means.add(name, values[tokens].sum().item(), len(tokens))
            return losses[tokens].sum()

        return summed


class _OfAnswers(Trainer):
    """For a loss whose terms are pairs or whole samples. `tokenize` gives all the tokens of one the same weight."""

    def _terms(self, row: Row) -> tuple[torch.Tensor, torch.Tensor]:
        weights = _in_lines(row, row.targets.weights)[:, 0]
        samples = torch.arange(0, len(weights), 2 if self.task == "dpo" else 1)
        return samples, weights[samples]

    def _run(self, model: Any, row: Row) -> SummedLoss:
        """TRL's loss knows no weights, so it is asked for the terms of one weight at a time."""
        mean_loss, weights = self._mean_loss(model, row), self._terms(row)[1]

        def summed(terms: torch.Tensor, means: Means) -> torch.Tensor:
            parts = []
            for weight in weights[terms].unique().tolist():
                alike = terms[weights[terms] == weight]
                mean, metrics = mean_loss(alike)
                parts.append(mean.float() * weight * len(alike))  # float16 would overflow
                for name, value in metrics.items():
                    means.add(name, value * len(alike), len(alike))
            return torch.stack(parts).sum()

        return summed

    def _fitted_rows(self, folder: Folder, rank: int, world_size: int) -> ShardDataset:
        reference = getattr(self, "ref_model", None)
        if reference is not None and (rows := ShardDataset(folder.dir, rank, world_size, model=reference)).padded:
            return rows
        return super()._fitted_rows(folder, rank, world_size)

    def _answers(self, model: Any, row: Row) -> tuple[Results, torch.Tensor | None]:
        results, aux_loss = _by_token(self, model, row)
        return {name: _in_lines(row, values) for name, values in results.items()}, aux_loss

    def _batch(self, row: Row) -> Results:
        """As if each sample had a prompt of one token."""
        answers = _in_lines(row, torch.ones_like(row.targets.ids, device=self.accelerator.device))
        mask = torch.nn.functional.pad(answers, (1, 0))
        return {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}

    def _reference(self, row: Row) -> Results:
        return self._answers(self.model if self.ref_model is None else self.ref_model, row)[0]


def _sides(pairs: torch.Tensor) -> torch.Tensor:
    """The samples of these pairs in TRL's order: all chosen ones, then all rejected ones."""
    return torch.cat([2 * pairs, 2 * pairs + 1])


def _lines(results: Results, samples: torch.Tensor) -> Results:
    return {name: values[samples] for name, values in results.items()}


class DPOTrainer(_OfAnswers, trl.DPOTrainer):
    """TRL's DPOTrainer."""

    task = "dpo"

    def _mean_loss(self, model: Any, row: Row) -> MeanLoss:
        batch, order = self._batch(row), _sides(torch.arange(len(row.sample_ids) // 2))
        # TRL calls this with the reference's adapter in place.
        chosen, rejected = self.compute_ref_log_probs(
            lambda **_: SimpleNamespace(**_lines(self._reference(row), order)), _lines(batch, order)
        )
        results, aux_loss = self._answers(model, row)

        def mean_loss(pairs: torch.Tensor) -> tuple[torch.Tensor, dict[str, float]]:
            own = _lines(batch, _sides(pairs)) | {
                "ref_chosen_logps": chosen[pairs],
                "ref_rejected_logps": rejected[pairs],
            }
            return _trls_loss(self, own, aux_loss=aux_loss, **_lines(results, _sides(pairs)))

        return mean_loss


class KTOTrainer(_OfAnswers, trl.KTOTrainer):
    """TRL's KTOTrainer."""

    task = "kto"

    def __init__(self, *positional: Any, **named: Any) -> None:
        super().__init__(*positional, **named)
        if self.calculate_KL and not (shards := self.train_dataset.shards).is_packed:
            raise PackerError(
                f"{shards.place}: has one sample in each row, but KTO sets each prompt beside another sample's answer.",
                "Balance with a larger --batch-size or --max-tokens.",
            )

    def _mean_loss(self, model: Any, row: Row) -> MeanLoss:
        batch = self._batch(row) | {"ref_logps": self._reference_logps(row)}
        batch["label"] = torch.tensor(row.fields["label"], device=self.accelerator.device)
        divergence = self._divergence(model, row) if self.calculate_KL else batch["ref_logps"].new_zeros(1)
        results, aux_loss = self._answers(model, row)

        def mean_loss(samples: torch.Tensor) -> tuple[torch.Tensor, dict[str, float]]:
            own = _lines(batch, samples) | {"KL_logps": divergence, "ref_KL_logps": torch.zeros_like(divergence)}
            return _trls_loss(self, own, aux_loss=aux_loss, **_lines(results, samples))

        return mean_loss

    def _compute_kl_logps(self, model: Any, batch: Results) -> torch.Tensor:
        return batch["KL_logps"]

    def _reference_logps(self, row: Row) -> torch.Tensor:
        without_kl = copy.copy(self)
        without_kl.calculate_KL = False
        logps, _ = without_kl.compute_ref_log_probs(
            lambda **_: SimpleNamespace(**self._reference(row)), self._batch(row)
        )
        return logps

    @torch.no_grad()
    def _divergence(self, model: Any, row: Row) -> torch.Tensor:
        """The mean log-ratio of answers to other prompts, on all ranks. A sample that is alone in its row has none."""
        crossed = row.with_answers_rotated()
        ratios = self._answers(model, crossed)[0]["log_probs"].sum(1) - self._reference_logps(crossed)
        own = torch.stack([ratios.sum(), ratios.new_tensor(len(ratios))]) * (len(ratios) > 1)
        total, count = self.accelerator.reduce(own, "sum")
        return total / count.clamp(min=1)


class RewardTrainer(_OfAnswers, trl.RewardTrainer):
    """TRL's RewardTrainer."""

    task = "dpo"

    def _fitted_rows(self, folder: Folder, rank: int, world_size: int) -> ShardDataset:
        if not hasattr(self.model, "score"):  # an encoder, which scores only whole lines
            return ShardDataset(folder.dir, rank, world_size, padded=True)
        return super()._fitted_rows(folder, rank, world_size)

    def _mean_loss(self, model: Any, row: Row) -> MeanLoss:
        if hasattr(self.model, "score"):
            with self.model.score.register_forward_hook(partial(_score_each_sample, self._scored_places(row))):
                rewards = run(model, row.inputs).logits[0][:, None]
        else:
            rewards = run(model, row.inputs).logits
        batch = {"attention_mask": rewards[::2]}  # TRL only counts it
        if "margin" in row.fields:
            batch["margin"] = torch.tensor([margin or 0 for margin in row.fields["margin"][::2]], device=rewards.device)
        return lambda pairs: _trls_loss(self, _lines(batch, pairs), logits=rewards[_sides(pairs)])

    def _scored_places(self, row: Row) -> torch.Tensor:
        """Given a sample alone, the model scores its last token that is not the pad token, which may be the EOS."""
        ids = row.inputs["input_ids"].flatten()
        places = torch.where(ids != self.model.config.get_text_config().pad_token_id)[0]
        return places[torch.searchsorted(places, row.targets.last_places, right=True) - 1]


def _score_each_sample(places: torch.Tensor, _head: Any, _inputs: Any, scores: torch.Tensor) -> torch.Tensor:
    """The model returns the scores of one token of a line. So each token gets those of all samples, as its classes."""
    return scores.flatten()[places].expand(*scores.shape[:2], -1)
