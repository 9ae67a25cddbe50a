"""Ways to run packer and to read its output that share no code with it."""

import json
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO
from itertools import groupby
from pathlib import Path

import pyarrow as pa

import packer
from packer.cli.app import run
from tests import real_tokenizers

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_data"
CASES = Path(__file__).parent / "cases"
TOOLS_TEMPLATE = CASES / "tools.jinja"
COMMAND = [sys.executable, "-m", "packer"]

load_tokenizer = cache(real_tokenizers.load)


def cli(*arguments, status=0, cwd=".", own_process=False, **options):
    """Run a command in this process. Options for `subprocess.run`, such as `env`, imply a process of its own."""
    arguments = list(map(str, arguments))
    if own_process or options:
        done = subprocess.run([*COMMAND, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300, **options)
    else:
        with chdir(cwd), redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
            done = subprocess.CompletedProcess(arguments, run(arguments), stdout.getvalue(), stderr.getvalue())
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_rows(paths):
    return [row for path in sorted(paths) for row in pa.ipc.open_stream(path.read_bytes()).read_all().to_pylist()]


def read_samples(out):
    return read_rows((out / "tokens").glob("[0-9]*.arrow"))


def read_shards(out):
    return [read_rows([path]) for path in sorted((out / "shards").glob("*.arrow"))]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def tokenized(folder, records, **options):
    """The summary and the samples."""
    summary = packer.tokenize(write_jsonl(folder / "data.jsonl", records), out=folder / "packed", **options)
    return summary, read_samples(folder / "packed")


def mask_of(sample):
    mask = [True] * len(sample["input_ids"])
    for start, end in sample["no_loss_spans"]:
        mask[start:end] = [False] * (end - start)
    return mask


def labels_of(sample):
    pairs = enumerate(zip(sample["input_ids"], mask_of(sample), strict=True))
    return [token if trained and position else -100 for position, (token, trained) in pairs]


def texts_of(sample, trained=True, tokenizer=real_tokenizers.SMOL):
    """The trained, or the masked, stretches of a sample, decoded by transformers and stripped."""
    runs = groupby(zip(sample["input_ids"], mask_of(sample), strict=True), lambda pair: pair[1])
    decode = load_tokenizer(tokenizer).decode
    return [decode([token for token, _ in pairs]).strip() for has_loss, pairs in runs if has_loss == trained]


def text_of(sample, tokenizer=real_tokenizers.SMOL):
    return load_tokenizer(tokenizer).decode(sample["input_ids"])


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def result(text):
    return {"role": "tool", "content": text}


def call(name, text="", /, **arguments):
    return assistant(text, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def moss(*turns, instruction="Be kind.\n"):
    """Each turn is the bodies of its five fields."""
    forms = {
        "Human": "<|Human|>: {}<eoh>\n",
        "Inner Thoughts": "<|Inner Thoughts|>: {}<eot>\n",
        "Commands": "<|Commands|>: {}<eoc>\n",
        "Tool Responses": "<|Results|>: {}<eor>\n",
        "MOSS": "<|MOSS|>: {}<eom>\n",
    }
    fields = [{key: form.format(body) for (key, form), body in zip(forms.items(), turn, strict=True)} for turn in turns]
    return {
        "meta_instruction": instruction,
        "num_turns": len(turns),
        "chat": {f"turn_{number}": turn for number, turn in enumerate(fields, 1)},
    }


def rollout(length, **more):
    ids = [10 + (length + 7 * position) % 200 for position in range(length)]
    return {"input_ids": ids, "loss_mask": [0] * (length // 2) + [1] * (length - length // 2), **more}
