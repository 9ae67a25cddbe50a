"""Tiny random models of many architectures, and stand-ins for the GPU kernels that some of them need."""

import sys
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

# Each config takes those that it knows. Large weights make a leak large.
SIZES = {
    **{"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3},
    **dict.fromkeys(("hidden_size", "intermediate_size", "n_embd", "d_model", "lru_width"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_d_ssm": 64},
}
# So that two layers have one of each kind.
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
OWN_SETTINGS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid", "granitemoehybrid"), HYBRID),
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 16}
    | {"n_groups": 1, "ssm_state_size": 8, "chunk_size": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "w_init_variance_scale": 1.0},
    "deepseek_v4": {"num_hidden_layers": 4},
}
FOR_IMAGES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")


def tiny_config(model_type):
    if model_type == "paligemma":
        parts = {
            name: _shrunk(CONFIG_MAPPING[model_type]().to_dict()[name]) for name in ("text_config", "vision_config")
        }
        return CONFIG_MAPPING[model_type](**parts, projection_dim=32)
    if model_type in FOR_IMAGES:
        parts = CONFIG_MAPPING[model_type]().to_dict()
        text, vision = (_shrunk(parts[name]) for name in ("text_config", "vision_config"))
        text.pop("layer_types", None)  # it lists the layers of the full size
        text["rope_parameters"]["mrope_section"] = [2, 3, 3]
        vision |= {"depth": 1, "num_heads": 2, "embed_dim": 32, "out_hidden_size": 32}
        return CONFIG_MAPPING[model_type](text_config=text, vision_config=vision)
    known = CONFIG_MAPPING[model_type]().to_dict()
    sizes = {name: value for name, value in SIZES.items() if name in known}
    return CONFIG_MAPPING[model_type](**sizes | OWN_SETTINGS.get(model_type, {}))


def _shrunk(config):
    return config | {name: value for name, value in SIZES.items() if name in config}


def tiny(model_type, **settings):
    config = tiny_config(model_type)
    config.update(settings)
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if model_type in (*FOR_IMAGES, "paligemma") else AutoModelForCausalLM
    return auto.from_config(config).eval()


@contextmanager
def stand_in_kernels(model):
    """causal-conv1d, flash-linear-attention and mamba-ssm run only on a GPU.

    Each stand-in demands its boundaries in the form that the real kernel does, and runs transformers' own torch code
    on one sample at a time. So a test shows that the boundaries reach every such layer, not that the kernels are right.
    """
    module = sys.modules[type(model).__module__]
    stand_ins = {
        "causal_conv1d_fn": _convolution,
        "torch_chunk_gated_delta_rule": _delta_rule,
        "mamba2_chunk_scan": _mamba_scan,
        "mamba2_split_conv1d_scan_combined": lambda _: lambda *args, **kwargs: None,  # the layer then takes two steps
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            if hasattr(module, name):
                patch.setattr(module, name, stand_in(getattr(module, name)))
        yield


def _slices(seq_idx, length):
    if seq_idx is None:
        return [slice(None)]
    assert seq_idx.dtype == torch.int32 and seq_idx.shape == (1, length)
    ends = seq_idx[0].unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    return [slice(*pair) for pair in pairwise([0, *ends])]


def _convolution(plain):
    def kernel(x, *weights, seq_idx=None, **more):
        return torch.cat([plain(x[..., part], *weights, **more) for part in _slices(seq_idx, x.shape[-1])], -1)

    return kernel


def _delta_rule(plain):
    def kernel(query, key, value, g, beta, cu_seqlens=None, seq_idx=None, **more):
        assert cu_seqlens is None or (cu_seqlens.ndim == 1 and len(query) == 1)
        bounds = [0, query.shape[1]] if cu_seqlens is None else cu_seqlens.unique().tolist()
        parts = ([tensor[:, start:end] for tensor in (query, key, value, g, beta)] for start, end in pairwise(bounds))
        return torch.cat([plain(*part, **more)[0] for part in parts], 1), None

    return kernel


def _mamba_scan(plain):
    def kernel(x, dt, a, b, c, seq_idx=None, **more):
        parts = _slices(seq_idx, x.shape[1])
        return torch.cat([plain(x[:, part], dt[:, part], a, b[:, part], c[:, part], **more) for part in parts], 1)

    return kernel
