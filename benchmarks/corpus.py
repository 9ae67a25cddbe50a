"""Large corpora, spliced from random slices of a small one. The encoders cache words, so repeats would flatter them.

To write one: python -m benchmarks.corpus FOLDER LAYOUT COUNT
"""

import datetime
import json
import os
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import orjson

from packer.model import MOSS_FIELDS, Json, body_of, body_text

RAGGED_SHARE = 0.29  # of the messages
RAGGED_EDGES = (("", " "), ("", "\n"), ("", "\n\n"), ("", " \n"), (" ", ""), ("\n", ""), ("\n\n", ""), (" ", "\n"))
VERBS = ("search", "calculate", "solve", "draw", "get", "list", "create", "update", "delete", "convert")
NOUNS = ("web", "price", "equation", "image", "weather", "file", "event", "order", "user", "route")
FIRST_DAY = datetime.date(2000, 1, 1)


def seed_file() -> Path:
    if folder := os.environ.get("PACKER_TEST_DATA"):
        return Path(folder) / "moss_1000.jsonl"
    return Path(__file__).parent.parent / "sample_data" / "moss.jsonl"


def moss_records(count: int) -> Iterator[Json]:
    """Each has the turns and the field lengths of a seed record, and text from the same field and language."""
    moulds, texts = [], defaultdict(list)
    for record in map(json.loads, seed_file().read_bytes().splitlines()):
        is_chinese = not record["chat"]["turn_1"]["Human"].isascii()
        turns = []
        for turn in record["chat"].values():
            turns.append([])
            for field in MOSS_FIELDS:
                text = turn[field.key]
                start, end, _ = body_of(text, field)
                turns[-1].append((field.key, text[:start], text[start:end], text[end:]))
                if end - start > 8:
                    texts[field.key, is_chinese].append(text[start:end])
        moulds.append((record["meta_instruction"], is_chinese, turns))
    pools = {key: "".join(parts) for key, parts in texts.items()}
    rng = random.Random(0)

    def spliced(body: str, pool: str) -> str:
        slices, left = [" "], int(len(body) * rng.uniform(0.8, 1.2))
        while left > 0:
            size = min(left, rng.randrange(20, 200))
            start = rng.randrange(len(pool) - size)
            slices.append(pool[start : start + size])
            left -= size
        return "".join(slices)

    for _ in range(count):
        instruction, is_chinese, turns = rng.choice(moulds)
        chat = {
            f"turn_{number}": {
                key: header + (spliced(body, pools[key, is_chinese]) if len(body) > 8 else body) + ending
                for key, header, body, ending in turn
            }
            for number, turn in enumerate(turns, 1)
        }
        yield {"meta_instruction": instruction, "num_turns": len(turns), "chat": chat}


def as_chat(record: Json) -> Json:
    messages = [{"role": "system", "content": record["meta_instruction"]}]
    for turn in record["chat"].values():
        for role, field in (("user", MOSS_FIELDS[0]), ("assistant", MOSS_FIELDS[-1])):
            messages.append({"role": role, "content": body_text(turn[field.key], field).strip()})
    return {"messages": messages}


def as_ragged(record: Json, rng: random.Random) -> Json:
    return {"messages": _ragged(as_chat(record)["messages"], rng)}


def as_dated(record: Json, days: int) -> Json:
    date = FIRST_DAY + datetime.timedelta(days)
    return as_chat(record) | {"chat_template_kwargs": {"date_string": date.strftime("%d %b %Y")}}


def as_agent(record: Json, rng: random.Random) -> Json:
    """With the inner thoughts as reasoning, and each command as one to four calls, in one message or in several."""
    turns = [_bodies(turn) for turn in record["chat"].values()]
    tools = _tools(turns[0][-1], rng)
    messages: list[Json] = [{"role": "system", "content": record["meta_instruction"]}]
    for question, thought, command, result, reply in turns:
        reasoning = {"reasoning_content": thought} if len(thought) > 8 else {}
        messages.append({"role": "user", "content": question})
        if len(command) > 8:
            count = rng.choice((1, 1, 2, 3, 4))
            uses = list(zip(_parts(command, count), _parts(result, count), strict=True))
            while uses:
                together = rng.randint(1, len(uses))
                messages += _calls_and_results(uses[:together], reasoning, tools, rng)
                uses = uses[together:]
        messages.append({"role": "assistant", "content": reply, **reasoning})
    return {"messages": _ragged(messages, rng), "tools": tools}


def agents_trace(length: int) -> Json:
    """One question, then calls and their results, then one reply: `length` messages in all."""
    rng = random.Random(length)
    turns = (_bodies(turn) for record in moss_records(length * 10) for turn in record["chat"].values())
    turns = (turn for turn in turns if len(turn[2]) > 8)
    question, *_, reply = next(turns)
    messages, tools = [{"role": "user", "content": question}], _tools(reply, rng)
    while len(messages) + 1 < length:
        _, thought, command, result, _ = next(turns)
        reasoning = {"reasoning_content": thought, "thinking": thought}  # gpt-oss reads the second
        messages += _calls_and_results([(command, result[:400])], reasoning, tools, rng)
    return {"messages": [*messages, {"role": "assistant", "content": reply}], "tools": tools}


def _bodies(turn: Json) -> list[str]:
    return [body_text(turn[field.key], field).strip() for field in MOSS_FIELDS]


def _parts(text: str, count: int) -> list[str]:
    return [text[len(text) * number // count : len(text) * (number + 1) // count].strip() for number in range(count)]


def _ragged(messages: list[Json], rng: random.Random) -> list[Json]:
    for message in messages:
        if message["content"] and rng.random() < RAGGED_SHARE:
            before, after = rng.choice(RAGGED_EDGES)
            message["content"] = before + message["content"] + after
    return messages


def _calls_and_results(
    uses: list[tuple[str, str]], reasoning: Json, tools: list[Json], rng: random.Random
) -> list[Json]:
    calls, results = [], []
    for query, result in uses:
        call_id = f"call_{rng.randrange(10**8)}"
        arguments = {"query": query, "limit": rng.randrange(10)}
        function = {"name": rng.choice(tools)["function"]["name"], "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": result, "tool_call_id": call_id})
    return [{"role": "assistant", "content": "", **reasoning, "tool_calls": calls}, *results]


def _tools(text: str, rng: random.Random) -> list[Json]:
    """One to three, which `text` describes, so that no two records have the same."""
    tools, count = [], rng.randint(1, 3)
    for verb, description in zip(rng.sample(VERBS, count), _parts(text, count), strict=True):
        properties = {
            "query": {"type": "string", "description": f"What to {verb}."},
            "limit": {"type": "integer", "description": "The most results to give."},
        }
        parameters = {"type": "object", "properties": properties, "required": ["query"]}
        function = {"name": f"{verb}_{rng.choice(NOUNS)}", "description": description[:60], "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


LAYOUTS: dict[str, Callable[[Json, random.Random], Json]] = {
    "moss": lambda record, _: record,
    "chat": as_ragged,
    "agent": as_agent,
    "tidy": lambda record, _: as_chat(record),
    "one_date": lambda record, _: as_dated(record, 0),
    "many_dates": lambda record, rng: as_dated(record, rng.randrange(10_000)),
}


def write_corpus(folder: Path, layout: str, count: int) -> Path:
    """A smaller corpus is the start of a larger one. The layout "trace" has one record, of `count` messages."""
    path, rng = folder / f"{layout}-{count}.jsonl", random.Random(1)
    if layout == "trace":
        path.write_bytes(orjson.dumps(agents_trace(count)) + b"\n")
    elif not path.exists():
        with path.open("wb") as file:
            for record in moss_records(count):
                file.write(orjson.dumps(LAYOUTS[layout](record, rng)) + b"\n")
    return path


if __name__ == "__main__":
    print(write_corpus(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
