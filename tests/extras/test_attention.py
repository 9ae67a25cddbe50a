"""Rows with shared prefixes, and the attention that runs them."""

import copy
from collections import defaultdict
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AttentionInterface, AutoModelForCausalLM, masking_utils, modeling_flash_attention_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import packer
from packer.train.layout import Form, Layout
from packer.train.rows import Row
from tests.extras.architectures import tiny
from tests.extras.folding import fold, logprobs_alone
from tests.support import labels_of, read_samples, tokenized

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


@cache
def model_of(model_type):
    own = SLIDING if model_type == "gemma3_text" else {}
    return tiny(model_type, num_key_value_heads=1, initializer_range=0.1, **own).train()


@st.composite
def related_samples(draw):
    """Each starts with none, some or all of an earlier one, and may add nothing."""
    tokens, samples = st.lists(st.integers(3, 9), max_size=8), []
    for _ in range(draw(st.integers(1, 5))):
        earlier = draw(st.sampled_from(samples))[0] if samples else []
        ids = earlier[: len(earlier) - draw(st.integers(0, len(earlier)))] + draw(tokens)
        ids += [5] * (2 - len(ids))
        untrained = len(ids) - draw(st.integers(1, len(ids) - 1))
        samples.append((ids, [-100] * untrained + ids[untrained:]))
    return samples


def row_of(samples, form):
    """A trained token weighs as much as its id."""
    shared = fold(samples) if form.by_paths else [0] * len(samples)
    own = [(ids[count:], labels[count:]) for (ids, labels), count in zip(samples, shared, strict=True)]
    ids, labels = (np.concatenate(part) for part in zip(*own, strict=True))
    lengths = np.array([len(each) for each, _ in own])
    layout = Layout(form, 0, ids, labels, labels.clip(0).astype(np.float32), lengths, lengths, np.array(shared))
    return Row(layout.inputs(), 0, True, 1, list(range(len(samples))), {}, [], 1.0, layout)


def with_gradients(model, logprobs):
    model.zero_grad()
    (logprobs * torch.linspace(0.1, 0.2, len(logprobs))).sum().backward()
    return [logprobs, *(parameter.grad for parameter in model.parameters())]


def sums_alone(model, samples):
    return torch.stack([logprobs_alone(model, *sample).sum() for sample in samples])


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe", "gemma3_text"])
@settings(max_examples=20, deadline=None, derandomize=True)
@given(samples=related_samples(), checkpointing=st.booleans())
def test_logprobs_and_gradients_are_those_of_each_sample_alone(model_type, samples, checkpointing):
    model = copy.deepcopy(model_of(model_type))
    expected = with_gradients(model, sums_alone(model, samples))
    if checkpointing:
        model.gradient_checkpointing_enable()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("packer.train.attention.BLOCK", 3)
        patch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "sdpa", None)  # so no mask can be built
        found = with_gradients(model, row_of(samples, Form(by_paths=True)).logprobs(model))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("form", [Form(), Form(padded=True), Form(by_paths=True)])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(samples=related_samples())
def test_each_token_has_its_weight_and_rotation_gives_each_prompt_the_answer_before_it(form, samples):
    model, crossed = model_of("llama"), []
    losses = [-logprobs_alone(model, ids, labels) @ torch.tensor(ids[1:]).float() for ids, labels in samples]
    torch.testing.assert_close(row_of(samples, form).loss(model), sum(losses))
    for index, (ids, labels) in enumerate(samples):
        prompt, answer = ids[: labels.count(-100)], [label for label in samples[index - 1][1] if label != -100]
        crossed.append((prompt + answer, [-100] * len(prompt) + answer))
    torch.testing.assert_close(row_of(samples, form).with_answers_rotated().logprobs(model), sums_alone(model, crossed))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("shared"), list(range(20, 30))
    records = [{"input_ids": start + [40 + n] * n, "loss_mask": [0] * 10 + [1] * n} for n in (3, 6, 4)]
    tokenized(folder, records)
    packer.balance(folder / "packed", dp=1, batch_size=3, share_prefixes=True)
    return folder / "packed"


def samples_of(row, out):
    samples = read_samples(out)
    return [(samples[number]["input_ids"], labels_of(samples[number])) for number in row.sample_ids]


def test_the_loaders_rows_run_on_the_model_and_its_copy_which_generate_and_save_as_before(out, tmp_path, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", sdpa_attention_forward)  # as in a new process
    model = tiny("llama")
    generate = partial(model.generate, torch.tensor([[5, 6, 7]]), max_new_tokens=5)
    generated, config = generate(), copy.deepcopy(model.config)
    (row,) = torch.utils.data.DataLoader(packer.ShardDataset(out, model=model), batch_size=None, num_workers=1)
    assert row.inputs["input_ids"].numel() == 13 + 16 + 14 - 2 * 9
    expected = sums_alone(model, samples_of(row, out))
    torch.testing.assert_close(model(**row.inputs, num_items_in_batch=1).loss, -expected.sum())
    packer.assert_samples_apart(model, row)
    assert torch.equal(generate(), generated) and model.config == config
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(row.logprobs(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def varlen_stand_in(
    calls, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale, **options
):
    """As flash attention documents it: a sequence's last query is its last key, and a window includes its edge."""
    calls.append(options)
    assert causal and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    left, cap, outputs = options.get("window_size", [len(k)])[0], options.get("softcap"), []
    for (q_start, q_end), (k_start, k_end) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        for query in range(q_start, q_end):
            own_key = k_end - (q_end - query)
            seen = slice(max(k_start, own_key - left), own_key + 1)
            scores = (q[query] * k[seen]).sum(-1) * softmax_scale
            scores = (scores / cap).tanh() * cap if cap else scores
            outputs.append((scores.softmax(0)[..., None] * v[seen]).sum(0))
    return torch.stack(outputs)


@torch.no_grad()
def test_flash_attention_gets_one_varlen_call_for_each_layer(out, monkeypatch):
    def flash(q, k, v, **options):
        edges = torch.tensor([0, q.shape[1]], dtype=torch.int32)
        return varlen(q[0], k[0], v[0], edges, edges, q.shape[1], q.shape[1], **options)[None]

    utils, calls = modeling_flash_attention_utils, []
    varlen = partial(varlen_stand_in, calls)
    supported = defaultdict(bool, dict.fromkeys(("window_size", "softcap", "max_seqlen_q", "max_seqlen_k"), True))
    options = partial(utils._process_flash_attention_kwargs, supports_mapping=supported)
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda _: ((flash, varlen, *[None] * 3), (options, None)))

    plain = tiny("gemma2", attn_logit_softcapping=0.5, **SLIDING)
    model = copy.deepcopy(plain)
    model.config._attn_implementation = "flash_attention_2"
    row = packer.ShardDataset(out, model=model)[0]
    calls.clear()
    torch.testing.assert_close(row.logprobs(model), sums_alone(plain, samples_of(row, out)))
    assert calls == [{"window_size": (3, 3), "softcap": 0.5}, {"softcap": 0.5}]


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("lfm2", "layers of the kind conv"),
        ("qwen3_next", "layers of the kind linear_attention"),
        ("gemma2", "eager, and not sdpa or flash"),  # soft-capping
        ("gpt_oss", "eager, and not sdpa or flash"),  # sinks
        ("doge", "refuses the packed row"),
    ],
)
def test_a_model_that_cannot_run_shared_prefixes_is_refused(model_type, cause, out):
    with pytest.raises(packer.PackerError, match=f"(?s){cause}.*without --share-prefixes"):
        packer.ShardDataset(out, model=tiny(model_type))


def test_the_proof_finds_a_model_that_counts_positions_by_itself_or_hides_its_window(out):
    def without(name):
        return lambda _, arguments, options: (arguments, {key: options[key] for key in options.keys() - {name}})

    model = tiny("llama")
    model.model.register_forward_pre_hook(without("position_ids"), with_kwargs=True)
    with pytest.raises(packer.PackerError, match="get other logits than alone"):
        packer.ShardDataset(out, model=model)
    with pytest.raises(packer.PackerError, match="does not tell its attention the sliding window"):
        packer.ShardDataset(out, model=tiny("llama", sliding_window=1000))


def test_nothing_runs_shared_prefixes_under_plain_attention(out):
    for arguments in {}, {"proved_apart": True}, {"padded": True}, {"padded": True, "model": tiny("llama")}:
        with pytest.raises(packer.PackerError, match=r"(?s)shared prefixes.*without --share-prefixes"):
            packer.ShardDataset(out, **arguments)
    row, other = packer.ShardDataset(out, model=tiny("llama"))[0], tiny("llama", _attn_implementation="eager")
    with pytest.raises(packer.PackerError, match="cannot run a row with shared prefixes"):
        row.logprobs(other)
    with pytest.raises(RuntimeError, match="size of tensor"):
        other(**row.inputs)
