"""Models for images. The hub serves only SmolVLM here, so the others are built from their configs, and are tiny."""

import base64
import io
import json
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from tests import real_tokenizers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16, "initializer_range": 0.3}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
VISION = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3}
PROCESSORS = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}


def picture(width=64, height=48, seed=0, kind="PNG", orientation=1):
    """The bytes of a file."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(blocks).resize((width, height), 0).save(file, kind, **{"exif": exif} if orientation > 1 else {})
    return file.getvalue()


def inline(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(data):
    return {"type": "image_url", "image_url": {"url": inline(data)}}


def text(words):
    return {"type": "text", "text": words}


@cache
def processor_of(folder):
    """transformers' own, which for Qwen cannot have its part for video without torchvision."""
    import transformers

    if "qwen" not in Path(folder).name:
        return transformers.AutoProcessor.from_pretrained(folder)
    parts = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder), real_tokenizers.load(folder)
    kind = getattr(transformers, f"{PROCESSORS[Path(folder).name]}Processor")
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(*parts, chat_template=parts[1].chat_template)


def by_processor(folder, messages, tensors="np", **options):
    """What transformers alone makes of messages whose images are `part`s."""
    from transformers.image_utils import load_image

    processor = processor_of(folder)
    lists = [[text(it["content"])] if isinstance(it["content"], str) else it["content"] for it in messages]
    images = [load_image(it["image_url"]["url"]) for parts in lists for it in parts if "image_url" in it]
    lists = [[{"type": "image"} if "image_url" in it else it for it in parts] for parts in lists]
    rendered = processor.apply_chat_template(
        [it | {"content": parts if it["content"] else ""} for it, parts in zip(messages, lists, strict=True)]
    )
    return processor(
        [images] if images else None, [rendered], add_special_tokens=False, return_tensors=tensors, **options
    )


@cache
def folder_of(model_type, root):
    """With a config, a tokenizer and a processor, and no weights."""
    folder = Path(root, model_type)
    tokenizer, config, processor = _gemma() if model_type == "gemma3" else _qwen(model_type)
    config.architectures = None
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    if model_type == "gemma3":
        (folder / "processor_config.json").write_text('{"image_seq_length": 4, "processor_class": "Gemma3Processor"}')
    return str(folder)


def _qwen(model_type):
    from transformers import CONFIG_MAPPING

    tokenizer = real_tokenizers.load(real_tokenizers.folder_of("small_qwen"))
    del tokenizer.apply_chat_template
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    tokenizer.chat_template = real_tokenizers.template("qwen3_vl" if model_type == "qwen3_vl" else "qwen2_5_vl")
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = VISION | {"depth": 1, "num_heads": 2, "embed_dim": 32, "out_hidden_size": 32, "patch_size": 14}
    config = CONFIG_MAPPING[model_type](
        text_config=TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [0]},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True)),
    )
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 256 * 28 * 28}
    return tokenizer, config, processor | {"processor_class": f"{PROCESSORS[model_type]}Processor"}


def _gemma():
    from transformers import AutoTokenizer, Gemma3Config

    # It has a token for three newlines, which joins the template's to those that the processor puts around an image.
    tokenizer = AutoTokenizer.from_pretrained(real_tokenizers.SMOL, extra_special_tokens=GEMMA_TOKENS)
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    tokenizer.chat_template = real_tokenizers.template("gemma3")
    config = Gemma3Config(
        text_config=TEXT | {"vocab_size": len(tokenizer)},
        vision_config=VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56, "patch_size": 14},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in GEMMA_TOKENS.items()},
    )
    processor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}}
    return tokenizer, config, processor | {"processor_class": "Gemma3Processor"}
