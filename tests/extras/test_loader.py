"""ShardDataset."""

import shutil

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import packer
from tests.extras.launch import launch
from tests.extras.ranks import tiny_model
from tests.promises.record import RELEASED
from tests.support import assistant, chat, labels_of, read_samples, read_shards, rollout, tokenized, user, write_jsonl
from tests.test_arguments import crashes_of


def gradients(model, batches, trained_tokens):
    model.zero_grad()
    loss = sum(model(**inputs, num_items_in_batch=trained_tokens).loss for inputs in batches)
    loss.backward()
    return [loss, *(parameter.grad.clone() for parameter in model.parameters())]


@pytest.mark.parametrize(("attention", "padded"), [("sdpa", False), ("eager", False), ("sdpa", True)])
def test_a_row_has_the_loss_and_gradients_of_its_samples_run_one_by_one(attention, padded, short):
    model, samples = tiny_model(attention), read_samples(short)
    row = max(packer.ShardDataset(short, 0, 2, padded=padded), key=lambda row: len(row.sample_ids))
    alone = [
        {"input_ids": torch.tensor([samples[n]["input_ids"]]), "labels": torch.tensor([labels_of(samples[n])])}
        for n in row.sample_ids
    ]
    expected = gradients(model, alone, row.trained_tokens)
    torch.testing.assert_close(gradients(model, [row.inputs], row.trained_tokens), expected)
    torch.testing.assert_close(row.loss(model), expected[0])
    sums = [-model(**inputs, num_items_in_batch=1).loss for inputs in alone]
    torch.testing.assert_close(row.logprobs(model), torch.stack(sums))
    if not padded:
        leaking = gradients(model, [{**row.inputs, "position_ids": None}], row.trained_tokens)
        assert not torch.allclose(leaking[0], expected[0])


def test_weights_reach_the_gradient_from_logits_taken_in_parts_and_logprobs_refuses_them(tmp_path, monkeypatch):
    monkeypatch.setattr("packer.train.rows.TOKENS_AT_ONCE", 3)
    ids, weights = list(range(5, 14)), [0, 0, 1, 0.5, 2, 3, 0.25, 1, 4]
    tokenized(tmp_path, [{"input_ids": ids, "loss_weights": weights}], tokenizer=RELEASED / "tiny")
    packer.balance(tmp_path / "packed", dp=1)
    model, (row,) = tiny_model("sdpa"), packer.ShardDataset(tmp_path / "packed")
    losses = torch.nn.functional.cross_entropy(
        model(torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:]), reduction="none"
    )
    expected = losses @ torch.tensor(weights[1:]) / sum(weights)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.parameters()) for loss in (row.loss(model), expected)))
    with pytest.raises(packer.PackerError, match="logprobs would ignore"):
        row.logprobs(model)


def test_only_the_first_row_is_given_by_index_and_that_moves_no_state(short):
    dataset = packer.ShardDataset(short, 0, 2)
    state = dataset.state_dict(step=1)
    dataset.load_state_dict(state)
    assert dataset[0].step == 1 and dataset.state_dict() == state and dataset[0][1:-1] == next(iter(dataset))[1:-1]
    for indexed in dataset, Subset(dataset, range(len(dataset))):
        with pytest.raises(packer.PackerError, match="not read by index"):
            indexed[1]
    dataset.load_state_dict(dataset.state_dict(step=dataset.steps))
    assert len(dataset) == 0 == dataset[0].step


def test_packed_rows_of_an_unknown_model_are_refused_and_each_way_out_works(tmp_path):
    tokenized(tmp_path, [rollout(5), rollout(7)], tokenizer=RELEASED / "tiny")
    packer.balance(tmp_path / "packed", dp=1, batch_size=2)
    with pytest.raises(packer.PackerError, match=r"(?s)no config\.json .*model=.*padded=True.*proved_apart=True"):
        packer.ShardDataset(tmp_path / "packed")
    for way_out in {"model": tiny_model()}, {"proved_apart": True}, {"padded": True}:
        assert packer.ShardDataset(tmp_path / "packed", **way_out).padded == ("padded" in way_out)


def test_a_build_stands_for_its_training_part(tmp_path):
    write_jsonl(tmp_path / "data.jsonl", [chat(user(f"Question {n}"), assistant("Yes")) for n in range(4)])
    recipe = {"tokenizer": str(RELEASED / "tiny"), "sources": {"quiz": {"path": "data.jsonl"}}, "balance": {"dp": 1}}
    write_jsonl(tmp_path / "recipe.yaml", [recipe])
    for out in tmp_path / "mixture", f"memory://{tmp_path.name}":
        packer.build(tmp_path / "recipe.yaml", out=out)
        assert [source for row in packer.ShardDataset(out, padded=True) for source in row.sources] == ["quiz"] * 4


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_torch_refuses_every_other_order(loader, short):
    dataset = packer.ShardDataset(short, 0, 2)
    for order in {"sampler": DistributedSampler(dataset, 2, 0)}, {"shuffle": True}, {"batch_sampler": [[1, 0]]}:
        with pytest.raises(ValueError, match="IterableDataset"):
            loader(dataset, **order)


def prepare_and_read(out, dispatch):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    next(iter(accelerator.prepare(DataLoader(packer.ShardDataset(out), batch_size=None))))


@pytest.mark.parametrize("dispatch", [None, False])
def test_accelerate_cannot_split_a_ranks_rows_again(dispatch, short):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="accelerate/data_loader"):
        launch(prepare_and_read, short, dispatch)


def test_before_there_is_a_process_group_the_launcher_tells_the_rank(short, monkeypatch):
    with pytest.raises(packer.PackerError, match="Pass the data-parallel rank too"):
        packer.ShardDataset(short, world_size=2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [row.sample_ids for row in packer.ShardDataset(short)] == [r["sample_ids"] for r in read_shards(short)[1]]
    packer.balance(short, dp=1)
    with pytest.raises(packer.PackerError, match="was made for 1 ranks, but the world size is 2"):
        packer.ShardDataset(short)
    assert len(packer.ShardDataset(short, rank=0, world_size=1)) == len(read_shards(short)[0])


def test_rows_come_with_their_step_boundaries_and_fields(short):
    shards = read_shards(short)
    for rank, shard in enumerate(shards):
        rows = list(packer.ShardDataset(short, rank, 2))
        assert len(rows) == len(shard) > shard[-1]["step"] + 1
        for row, stored, following in zip(rows, shard, [*shard[1:], {"step": -1}], strict=True):
            lengths, step = stored["seq_lengths"], stored["step"]
            assert (row.step, row.ends_step) == (step, following["step"] != step)
            assert row.trained_tokens == sum(
                n != -100 for s in shards for r in s if r["step"] == step for n in r["labels"]
            )
            assert row.inputs["cu_seq_lens_q"].tolist() == [sum(lengths[:n]) for n in range(len(lengths) + 1)]
            assert (row.inputs["cu_seq_lens_q"].dtype, row.inputs["max_length_q"]) == (torch.int32, max(lengths))
            assert (row.fields, row.inputs["use_cache"]) == ({"reward": [n / 2 for n in row.sample_ids]}, False)


def test_padding_goes_by_position_where_pad_is_eos(packed):
    row, stored = packer.ShardDataset(packed, 0, 4, padded=True)[0], read_shards(packed)[0][0]
    mask = row.inputs["attention_mask"].bool()
    assert (
        mask.sum(1).tolist() == stored["seq_lengths"] and row.inputs["input_ids"][mask].tolist() == stored["input_ids"]
    )
    assert row.inputs["labels"][~mask].unique().tolist() == [-100]


def test_epochs_reorder_whole_steps_alike_on_every_rank_and_resume(short):
    orders = []
    for rank, shard in enumerate(read_shards(short)):
        dataset = packer.ShardDataset(short, rank, 2)
        dataset.set_epoch(1)
        planned = {tuple(row["sample_ids"]): row["step"] for row in shard}
        rows = [(row.step, planned[tuple(row.sample_ids)], row.sample_ids) for row in dataset]
        assert len({pair[:2] for pair in rows}) == dataset.steps and len(rows) == len(shard)
        orders.append([pair[1] for pair in rows])
        dataset.load_state_dict(dataset.state_dict(step=2))
        assert [(row.step, row.sample_ids) for row in dataset] == [(step, ids) for step, _, ids in rows if step >= 2]
    assert orders[0] == orders[1] != sorted(orders[0])


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_persistent_workers_follow_the_epoch(start, short):
    dataset = packer.ShardDataset(short, 1, 2)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True, multiprocessing_context=start)
    for epoch in (0, 3):
        dataset.set_epoch(epoch)
        assert [row[1:-1] for row in loader] == [row[1:-1] for row in dataset]


def test_shards_load_without_tokens_and_another_world_size_gives_the_command(short):
    shutil.rmtree(short / "tokens")
    assert len(packer.ShardDataset(short, 0, 2)) == len(read_shards(short)[0])
    with pytest.raises(packer.PackerError, match=r"packer balance .*packed --dp 4 --batch-size 4 --max-tokens 60`"):
        packer.ShardDataset(short, 0, 4)


@pytest.mark.parametrize("wrong", [{"dir": None}, {"rank": "0"}, {"world_size": 2.0}, {"padded": "no"}])
def test_an_argument_of_the_wrong_type_is_named(wrong, short):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} is .*; it must be"):
        packer.ShardDataset(**{"dir": short, "rank": 0, "world_size": 2, **wrong})


def test_a_value_of_any_type_gives_a_result_or_a_packer_error(short):
    assert crashes_of(packer.ShardDataset, {"dir": short, "rank": 0, "world_size": 2}) == []
    assert crashes_of(packer.ShardDataset(short, 0, 2).set_epoch, {"epoch": 1}) == []
