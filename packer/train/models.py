"""Which models get packed rows: only those that were seen to keep the samples of a row apart."""

import re
from importlib.metadata import version

from packer.errors import PackerError
from packer.store.shards import ShardsFolder
from packer.store.tokenizer import Architecture

Version = tuple[int, ...]

# Each model_type ran as a tiny random model under each of these versions of transformers. It stands under the first
# from which on a packed row gave the logits of its samples alone. Those that need GPU kernels had stand-ins for them,
# and refused the row without.
APART_SINCE: dict[Version, str] = {
    (4, 53, 1): """
        arcee aria aria_text aya_vision bitnet cohere cohere2 deepseek_v3 diffllama gemma gemma2 gemma3 gemma3_text
        gemma3n_text glm glm4 got_ocr2 gpt_neox granite helium idefics2 idefics3 internvl llama llama4 llama4_text
        llava llava_next llava_next_video llava_onevision mistral mistral3 mixtral olmo olmo2 phi phi3 qwen2 qwen3
        qwen3_moe shieldgemma2 smollm3 smolvlm starcoder2 vipllava""",
    (4, 57): """
        cohere2_vision deepseek_v2 deepseek_vl deepseek_vl_hybrid ernie4_5 ernie4_5_moe exaone4 flex_olmo glm4_moe
        gpt-sw3 gpt2 gpt_bigcode hunyuan_v1_dense hunyuan_v1_moe lfm2_vl longcat_flash ministral modernbert-decoder
        olmo3 ovis2 seed_oss vaultgemma""",
    (5, 2): """
        apertus cwm exaone_moe fuyu glm4_moe_lite gpt_neox_japanese gptj granitemoe granitemoeshared jais2 jetmoe
        lighton_ocr minimax_m2 ministral3 mllama mllama_text_model nanochat nemotron olmoe persimmon phi4_multimodal
        phimoe qwen2_moe qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text solar_open stablelm video_llama_3
        video_llava youtu""",
    (5, 10): """
        cohere2_moe emu3 emu3_text_model exaone4_5 gemma4 gemma4_text gemma4_unified gemma4_unified_text git
        hrm_text hy_v3 hyperclovax laguna mellum mistral4 pp_chart2table qianfan_ocr qwen3_omni_moe_text
        qwen3_omni_moe_thinker""",
    (5, 20): """
        axk1 axk2 bamba cosmos3_omni ctrl deepseek_v32 doge falcon_h1 glm_moe_dsa granite_swa granitemoe_swa hy_v4
        hyperclovax_vision_v2 kimi_k25 kolibri1 lfm2 minicpm3 minimax_m3_vl minimax_m3_vl_text molmo2 molmo2_text
        moshi moss_transcribe_diarize muse_glimmer muse_glimmer_text muse_spark muse_spark_text nemotron_h
        olmo_hybrid qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next unlimited_ocr unlimited_ocr_text""",
    (5, 27): """
        afmoe apertus1p5_text beam biogpt codegen dory dots3_note_text ergo exaone falcon flint gpt_oss
        granite_docling granite_docling_text granitemoehybrid hy_v4_vl hy_v4_vl_text inkling2_loop_text
        inkling2_text internlm3 iquestcoder lara_mini lfm3 llava_onevision1_5 minicpm5_moe mistral_large4
        mistral_large4_text molmo3 molmo3_text opt ovis2_5 param2moe qwen4 qwen4_moe qwen4_moe_text qwen4_text
        sarvam_mla sarvam_moe xglm""",
}
HAS_SAMPLING_STRATEGY = (5, 2)  # the first transformers that has train_sampling_strategy, which the exports set
# Megatron has layers of its own, and only these kinds are known to need nothing but the row's boundaries.
PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}


def require_apart(shards: ShardsFolder, transformers: Version | None, unpack: str, overrule: str) -> Architecture:
    """`transformers` will run the rows; None stands for a trainer with attention of its own, such as Megatron.

    `unpack` is the caller's way to one sample in each sequence, and `overrule` its option that skips this check.
    """
    architecture = shards.architecture()
    if_proved = f"If packer.assert_samples_apart passes on the model that you train, pass {overrule}."
    if architecture is None:
        raise PackerError(
            f"{shards.place}: has rows of several samples, and its tokenizer came with no config.json that tells "
            "whether your model keeps them apart.",
            f"Tokenize with --tokenizer set to the model itself, or {unpack}. {if_proved}",
        )
    models = f"{architecture.outer_type or architecture.model_type} models"
    needed = apart_since(architecture)
    if needed is None or (transformers is None and not set(architecture.layer_types) <= PLAIN_LAYERS):
        where, upgrade = "", ""
    elif transformers and transformers < needed:
        where, upgrade = f" under transformers {dotted(transformers)}", f"transformers {dotted(needed)}"
    elif transformers and transformers < (5,) and installed("torch") < (2, 6):
        where, upgrade = " under transformers 4 with a torch before 2.6", "torch 2.6"
    else:
        return architecture
    raise PackerError(
        f"{shards.place}: has rows of several samples, and {models} are not known to keep them apart{where}. Each "
        "sample could see those before it.",
        (f"Upgrade to {upgrade}, or {unpack}." if upgrade else f"To keep them apart, {unpack}.") + f" {if_proved}",
    )


def apart_since(architecture: Architecture | None) -> Version | None:
    """The first transformers that serves the model, or None. With no model named, the first that serves any."""
    if architecture is None:
        return min(APART_SINCE)
    since = {name: first for first, names in APART_SINCE.items() for name in names.split()}
    names = {architecture.model_type, architecture.outer_type or architecture.model_type}
    if "alibi" in architecture.layer_types or not names <= since.keys():
        return None
    return max(since[name] for name in names)


def dotted(numbers: Version) -> str:
    return ".".join(map(str, numbers))


def installed(package: str) -> Version:
    return tuple(int(number) for number in re.findall(r"\d+", version(package))[:3])
