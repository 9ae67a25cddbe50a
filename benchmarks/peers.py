"""What packer is compared with. Each runs as a process of its own: python -m benchmarks.peers NAME DATA TOKENIZER."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import orjson

MAX_LENGTH = 2048
FIELDS = ("Human", "Inner Thoughts", "Commands", "Tool Responses", "MOSS")


def moss_recipe(record: dict, encode, max_length: int = MAX_LENGTH) -> tuple[list[int], list[tuple[int, int]]] | None:
    """The original recipe, with its fixed 5 and 2 tokens around a tool result. The tests use it too."""
    ids = encode(record["meta_instruction"])
    spans = [(0, len(ids))]
    for number in range(1, int(record["num_turns"]) + 1):
        fields = [encode(record["chat"][f"turn_{number}"][key]) for key in FIELDS]
        if len(ids) + sum(map(len, fields)) > max_length:
            break
        start = len(ids) + sum(map(len, fields[:3]))
        spans.append((start + 5, start + len(fields[3]) - 2))
        ids += [token for field in fields for token in field]
    return (ids, spans) if len(spans) > 1 else None


def plain_loop(data: Path, name: str) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    with data.open("rb") as lines:
        for line in lines:
            moss_recipe(json.loads(line), tokenizer.encode)


def datasets_map(data: Path, name: str, marked_template: str) -> None:
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    options = {"chat_template": Path(marked_template).read_text(), "truncation": True, "max_length": MAX_LENGTH}

    def encode(record: dict) -> dict:
        messages, tools = record["messages"], record.get("tools")
        return tokenizer.apply_chat_template(messages, tools, return_assistant_tokens_mask=True, **options)

    with tempfile.TemporaryDirectory(dir=data.parent) as cache:
        records = datasets.Dataset.from_json(str(data), cache_dir=cache)
        records.map(encode, num_proc=os.cpu_count(), remove_columns=records.column_names)


def floor(data: Path, tokenizer_json: str, part: str, parts: str) -> None:
    """JSON parsing and the fast encoder alone, on one part of the file. Nothing is rendered, masked or written."""
    if re.search(rb'"byte_fallback": ?true', source := Path(tokenizer_json).read_bytes()):
        import gigatoken

        encode_one = gigatoken.Tokenizer.from_json(source).backend.encode

        def encode(texts: list[str]) -> list:
            return list(map(encode_one, texts))
    else:
        import fastokens

        encode = fastokens.Tokenizer.from_file(tokenizer_json).encode_batch_flat
    start, end = (data.stat().st_size * (int(part) + n) // int(parts) for n in (0, 1))
    with data.open("rb", buffering=1 << 20) as file:
        file.seek(start)
        if start:
            file.readline()
        while file.tell() < end and (lines := file.readlines(min(1 << 21, end - file.tell()))):
            encode([text for line in lines for text in texts_of(orjson.loads(line)) if text])


def texts_of(record: dict) -> list[str]:
    """What a whole conversation's sample holds, without the markup. Only the last turn keeps its reasoning."""
    if "chat" in record:
        return [record["meta_instruction"], *(text for turn in record["chat"].values() for text in turn.values())]
    texts, thoughts = [], []
    if "tools" in record:
        texts.append(orjson.dumps(record["tools"]).decode())
    for message in record["messages"]:
        texts.append(message["content"])
        if message["role"] == "user":
            thoughts = []
        elif "reasoning_content" in message:
            thoughts.append(message["reasoning_content"])
        for call in message.get("tool_calls", ()):
            texts.append(orjson.dumps(call["function"]).decode())
    return texts + thoughts


if __name__ == "__main__":
    peers = {"plain_loop": plain_loop, "datasets_map": datasets_map, "floor": floor}
    peers[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
