"""ShardDataset(model=) and row.loss. test_architectures.py holds both against many models."""

import shutil
from itertools import groupby, product

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import AutoModelForSequenceClassification

import packer
from tests.extras.architectures import tiny, tiny_config
from tests.extras.folding import logprobs_alone
from tests.extras.launch import launch
from tests.extras.test_architectures import folder_for
from tests.promises.record import RELEASED
from tests.support import assistant, chat, labels_of, read_samples, read_shards, user, write_jsonl


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = folder_for(tiny_config("paligemma"), tmp_path_factory.mktemp("fitting"))
    packer.balance(out, dp=1, batch_size=3)
    return out


def with_faint_leak(model):
    """Each token gets a little of the one before it, as from a convolution with small weights."""

    def leak(_module, _inputs, states):
        return states + 0.005 * torch.nn.functional.pad(states, (0, 0, 1, -1))

    model.get_input_embeddings().register_forward_hook(leak)
    return model


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("leaks", [False, True])
def test_the_proof_tells_a_faint_leak_from_rounding_and_dropout_and_leaves_no_trace(model_type, dtype, leaks, out):
    model = tiny(model_type, initializer_range=0.02, attention_dropout=0.5)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(with_faint_leak(model) if leaks else model, lora).to(dtype).train()
    model.get_output_embeddings().eval()
    model.register_forward_hook(lambda *_: torch.rand(1).numel() and None)  # as layer drop does, even in evaluation
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    assert packer.ShardDataset(out, model=model).padded == leaks
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("leaks", [False, True])
def test_a_reward_model_is_proved_too(leaks, out, caplog):
    model = AutoModelForSequenceClassification.from_config(tiny_config("llama"))
    assert packer.ShardDataset(out, model=with_faint_leak(model) if leaks else model).padded == leaks
    assert ("padded batches" in caplog.text) == leaks


def test_a_model_whose_loss_is_wrong_even_alone_is_refused(out):
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, cause in (
        (tiny("bert"), "see those after it"),
        (peft.get_peft_model(tiny("llama"), tuning), "adds tokens"),
        (tiny("llama").to("meta"), "meta device"),
    ):
        with pytest.raises(packer.PackerError, match=cause):
            packer.ShardDataset(out, model=model, padded=True)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_paligemma_does_not_see_the_tokens_that_it_predicts(batch_size, tmp_path):
    out, model = folder_for(tiny_config("paligemma"), tmp_path), tiny("paligemma")
    packer.balance(out, dp=1, batch_size=batch_size)
    causal = tiny("paligemma", _attn_implementation="eager")
    expected = [logprobs_alone(causal, sample["input_ids"], labels_of(sample)).sum() for sample in read_samples(out)]
    for arguments in {"padded": True}, {"model": model}:
        for row in packer.ShardDataset(out, **arguments):
            torch.testing.assert_close(row.logprobs(model), torch.stack([expected[n] for n in row.sample_ids]))


@pytest.mark.parametrize("padded", [False, True])
def test_the_auxiliary_loss_is_kept_if_the_model_asks_for_it(padded, out):
    losses = []
    for asks in False, True:
        model = tiny("qwen3_moe", output_router_logits=asks, router_aux_loss_coef=0.5)
        row = packer.ShardDataset(out, model=model, padded=padded)[0]
        losses.append(row.loss(model))
        torch.testing.assert_close(losses[-1], model(**packer.ShardDataset(out, padded=True)[0].inputs).loss)
    assert losses[1] > losses[0] + 0.5


def test_ordinary_rows_also_run_on_a_reference_with_other_attention(out):
    model = tiny("llama")
    row = packer.ShardDataset(out, model=model)[0]
    torch.testing.assert_close(row.logprobs(tiny("llama", _attn_implementation="eager")), row.logprobs(model))


def with_fsdp_1(model):
    policy = ModuleWrapPolicy([type(model.base_model.layers[0])])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def with_fsdp_2(model):
    for layer in model.base_model.layers:
        fully_shard(layer)
    return fully_shard(model)


WRAPPERS = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp1": with_fsdp_1, "fsdp2": with_fsdp_2}
# Mamba leaks. LFM2 raises an error in the middle of a packed row.
RUNS = [("packed", "llama"), ("shared", "llama"), ("packed", "mamba"), ("packed", "lfm2")]
WEIGHTS = {"light": 0.5, "heavy": 3}


def train_rank(folder):
    dist.init_process_group("gloo")
    results = {}
    for wrapper, wrap in WRAPPERS.items():
        for name, model_type in RUNS:
            model = tiny(model_type).train()
            if name == "shared":
                model.gradient_checkpointing_enable()
            model = wrap(model)
            dataset = packer.ShardDataset(folder / name, model=model)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for row in dataset:
                assert "labels" not in row.inputs
                (row.loss(model) * 2).backward()
                if row.ends_step:
                    optimizer.step()
                    optimizer.zero_grad()
            weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            results[wrapper, name, model_type] = dataset.padded, weights
    model = with_faint_leak(tiny("llama")) if dist.get_rank() else tiny("llama")
    assert packer.ShardDataset(folder / "packed", model=model).padded
    torch.save(results, folder / f"rank-{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


def trained_one_by_one(model, out):
    samples, optimizer = read_samples(out), torch.optim.SGD(model.parameters(), lr=0.01)
    rows = sorted((row for shard in read_shards(out) for row in shard), key=lambda row: row["step"])
    for _, step in groupby(rows, lambda row: row["step"]):
        loss = total = 0
        for number, source in [pair for row in step for pair in zip(row["sample_ids"], row["sources"], strict=True)]:
            labels = labels_of(samples[number])
            loss -= WEIGHTS[source] * logprobs_alone(model, samples[number]["input_ids"], labels).sum()
            total += WEIGHTS[source] * (len(labels) - labels.count(-100))
        (loss / total).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_two_ranks_learn_as_one_process_does_from_single_samples(tmp_path):
    recipe = {"tokenizer": str(RELEASED / "tiny"), "sources": {}, "balance": {"dp": 2}}
    for name, weight in WEIGHTS.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [chat(user("Hi"), assistant(name[0] * n)) for n in range(1, 7)])
        recipe["sources"][name] = {"path": f"{name}.jsonl", "weight": weight}
    packer.build(write_jsonl(tmp_path / "recipe.yaml", [recipe]), out=tmp_path / "mixture")
    for name in "packed", "shared":
        shutil.copytree(tmp_path / "mixture" / "train", tmp_path / name)
    packer.balance(tmp_path / "packed", dp=2, batch_size=3, max_tokens=70)
    packer.balance(tmp_path / "shared", dp=2, batch_size=3, max_tokens=70, share_prefixes=True)
    assert any(any(row["shared_lengths"]) for row in read_shards(tmp_path / "shared")[0])
    launch(train_rank, tmp_path)
    ranks = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)]
    for name, model_type in RUNS:
        expected = trained_one_by_one(tiny(model_type), tmp_path / name)
        for results, wrapper in product(ranks, WRAPPERS):
            padded, found = results[wrapper, name, model_type]
            assert padded == (model_type != "llama")
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
