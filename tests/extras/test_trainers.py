"""Two real ranks, against one process that runs each sample alone."""

import shutil
from functools import partial
from itertools import accumulate, groupby

import pytest
import torch
import transformers

import packer
from tests.extras.launch import launch, output_of_example
from tests.extras.ranks import run_printed, tiny_model, train_rank, trained_rows, trainer_for
from tests.promises.record import RELEASED
from tests.support import assistant, chat, labels_of, read_samples, read_shards, rollout, tokenized, user


def trained_one_by_one(out):
    model, samples, rows = tiny_model(), read_samples(out), [row for shard in read_shards(out) for row in shard]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(rows[-1]["step"] + 1):
        members = [samples[number] for row in rows if row["step"] == step for number in row["sample_ids"]]
        count = sum(label != -100 for sample in members for label in labels_of(sample))
        for sample in members:
            ids, labels = torch.tensor([sample["input_ids"]]), torch.tensor([labels_of(sample)])
            model(ids, labels=labels, num_items_in_batch=count).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(
    ("target", "caps"),
    [
        ("loop", None),
        ("trl", {"max_tokens": 64, "pad_to": 8, "epochs": 2}),
        ("trl", {"batch_size": 6, "max_tokens": 70}),
        ("hf", {"batch_size": 4}),
    ],
)
def test_each_rank_sees_its_planned_rows_and_learns_as_from_single_samples(target, caps, short, tmp_path):
    exported = None
    if caps:
        packer.balance(short, dp=2, **caps)
        exported = packer.export(short, to=target, out=tmp_path / "train.parquet")
    launch(train_rank, tmp_path, exported)
    expected = trained_one_by_one(short)
    for rank, shard in enumerate(read_shards(short)):
        rows, steps, weights = torch.load(tmp_path / f"rank-{rank}.pt")
        assert rows == [row["input_ids"] for row in shard]
        assert steps == list(accumulate(len(list(group)) for _, group in groupby(row["step"] for row in shard)))
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("target", "from_step"), [("hf", 3), ("trl", 20)])
def test_a_run_that_resumes_from_a_step_trains_each_planned_row_once(target, from_step, short, tmp_path):
    """At step 20, the checkpoint has more steps behind it than the new file has."""
    packer.balance(short, dp=1, batch_size=4, pad_to=4, epochs=2)
    exported, model = packer.export(short, to=target, out=tmp_path / "first.parquet"), tiny_model()
    rows = trained_rows(model)
    trainer_for(model, exported, tmp_path, save_strategy="steps", save_steps=from_step).train()
    assert rows == [row["input_ids"] for row in read_shards(short)[0]]

    packer.balance(short, dp=1, max_tokens=64, pad_to=4, epochs=2, from_step=from_step)
    exported, model = packer.export(short, to=target, out=tmp_path / "rest.parquet"), tiny_model()
    rows, trainer = trained_rows(model), trainer_for(model, exported, tmp_path)
    trainer.train(resume_from_checkpoint=str(tmp_path / "run" / f"checkpoint-{from_step}"))
    (shard,) = read_shards(short)
    assert rows == [row["input_ids"] for row in shard]
    assert trainer.state.global_step == shard[-1]["step"] + 1


@pytest.mark.parametrize(("target", "batch_size"), [("trl", 3), ("hf", 3), ("hf", 1)])
def test_the_settings_evaluate_each_sample_alone_whatever_fields_are_kept(target, batch_size, tmp_path):
    records = [rollout(4 + 3 * n, label="good", tags=["a"] * n) for n in range(9)]
    _, samples = tokenized(tmp_path, records, keep=["label", "tags"])
    packer.balance(tmp_path / "packed", dp=1, batch_size=batch_size)
    exported, model = packer.export(tmp_path / "packed", to=target, out=tmp_path / "train.parquet"), tiny_model()
    trainer, losses = trainer_for(model, exported, tmp_path), []
    for row in read_shards(tmp_path / "packed")[0]:
        members = [(samples[n]["input_ids"], labels_of(samples[n])) for n in row["sample_ids"]]
        count = sum(label != -100 for label in row["labels"])
        alone = (model(torch.tensor([i]), labels=torch.tensor([n]), num_items_in_batch=count) for i, n in members)
        losses.append(sum(output.loss.item() for output in alone))
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_after_add_tokens_the_printed_lines_make_the_model_fit_the_data(tmp_path):
    base = shutil.copytree(RELEASED / "tiny", tmp_path / "base")
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}<|new|>{{ m.role }} {{ m.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|new|>assistant {% endif %}"
    )
    tokenized(tmp_path, [chat(user("Hi"), assistant("Yo"))] * 2, tokenizer=base, add_tokens=True)
    packer.balance(tmp_path / "packed", dp=1)
    export = partial(packer.export, tmp_path / "packed", proved_apart=True)
    exported, model = export(to="hf", out=tmp_path / "train.parquet"), tiny_model()
    model.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained(base)))
    with pytest.raises(IndexError):
        trainer_for(model, exported, tmp_path).train()
    tokenizer = run_printed(exported, "resize_token_embeddings", transformers=transformers, model=model)["tokenizer"]
    assert tokenizer.eos_token == "<|done|>" and trainer_for(model, exported, tmp_path).train().global_step == 1
    for target in ("datasets", "jsonl"):
        assert export(to=target, out=tmp_path / target)["advice"][-1] in exported["advice"]


def test_the_example_runs(short):
    output = output_of_example("train_ddp.py", short)
    assert "rank 0 step 1" in output and "rank 1 step 1" in output
