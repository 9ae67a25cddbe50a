"""packer.assert_samples_apart. test_architectures.py holds it against the loss of many models."""

import copy

import pytest
import torch
import torch.distributed as dist

import packer
from tests.extras.architectures import tiny
from tests.support import rollout, tokenized
from tests.test_arguments import crashes_of

LEAKS = r"does not keep packed samples apart: 3 of the row's 4 .*\n.*padded=True"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apart")
    tokenized(folder, [rollout(length) for length in (2, 40, 17, 130)])
    packer.balance(folder / "packed", dp=1, batch_size=4)
    return folder / "packed"


@pytest.fixture
def row(out):
    return packer.ShardDataset(out)[0]


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Widened(torch.nn.Module):
    """As accelerate runs a model in mixed precision: nothing outside the forward pass shows bfloat16."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        with torch.autocast("cpu", torch.bfloat16):
            output = self.model(**inputs)
        output.logits = output.logits.float()
        return output


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16, "mixed"])
def test_rounding_passes_and_a_leak_does_not(model_type, precision, row):
    model = tiny(model_type, initializer_range=0.05)
    model = Widened(model) if precision == "mixed" else model.to(precision)
    packer.assert_samples_apart(model, row)
    for leaking in ({"use_cache": True}, {"position_ids": None}):
        with pytest.raises(packer.PackerError, match=LEAKS):
            packer.assert_samples_apart(model, row.inputs | leaking)


@pytest.mark.parametrize("use_cache", [False, True])
def test_dropout_is_no_leak_and_the_model_is_left_as_it_was(use_cache, row):
    model = tiny("gpt2", resid_pdrop=0.5).train()
    model.transformer.h[0].eval()
    modes, weights = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    random_state, keys = torch.get_rng_state(), list(row.inputs)
    if use_cache:
        with pytest.raises(packer.PackerError, match=LEAKS):
            packer.assert_samples_apart(model, row.inputs | {"use_cache": True})
    else:
        packer.assert_samples_apart(model, row)
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state) and list(row.inputs) == keys


def test_ddp_and_compile_are_passed_by_so_that_no_rank_waits_for_another(row, one_rank):
    calls = []
    for model_type in ("llama", "bloom"):
        wrapped = torch.nn.parallel.DistributedDataParallel(tiny(model_type))
        wrapped.register_forward_pre_hook(lambda *_: calls.append("forward"))
        for model in (wrapped, torch.compile(wrapped, backend="eager")):
            if model_type == "llama":
                packer.assert_samples_apart(model, row)
            else:
                with pytest.raises(packer.PackerError, match=LEAKS):
                    packer.assert_samples_apart(model, row)
    assert calls == []


def test_a_row_of_one_sample_proves_nothing_and_says_so(row):
    first = {"input_ids": row.inputs["input_ids"][:, :2], "position_ids": row.inputs["position_ids"][:, :2]}
    with pytest.warns(UserWarning, match="only one sample, so nothing was checked"):
        packer.assert_samples_apart(tiny("bloom"), first)


def test_nan_does_not_pass(row):
    model = tiny("llama")
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(packer.PackerError, match="NaN"):
        packer.assert_samples_apart(model, row)


def test_a_wrong_argument_is_named(row):
    model = tiny("llama")
    assert crashes_of(packer.assert_samples_apart, {"model": model, "row": row}) == []
    with pytest.raises(ValueError, match=r"(?s)^model is a LlamaModel, .*with its language head"):
        packer.assert_samples_apart(model.model, row)
    two_rows = {name: row.inputs[name].repeat(2, 1) for name in ("input_ids", "position_ids")}
    with pytest.raises(ValueError, match=r"(?s)^row is .*not a batch of several"):
        packer.assert_samples_apart(model, two_rows)
