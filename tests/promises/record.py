"""Observe what packer makes of stored folders. The make scripts run this on a release, the tests on today's code."""

import io
import json
import runpy
import signal
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

import packer

RELEASED = Path(__file__).absolute().parent / "released"  # in format 1
FORMAT_2 = RELEASED.with_name("format_2")
FORMAT_2_EXPORTS = [("resumed", "trl", "trl.parquet"), ("resumed", "jsonl", "lines"), ("moss", "datasets", "ds")]
FORMAT_2_FOLDERS = ["moss", "pairs", "resumed", "mixture/train", "mixture/validation"]

# The flags of tokenize and of balance that made each folder of format 1.
FOLDERS = {
    "moss": ("--max-length 300 --skip-invalid", "--dp 2 --batch-size 2 --drop-last"),
    "tools": ("--max-length 400", "--dp 2 --max-tokens 640 --cost flops --hidden-size 64"),
    "groups": ("--max-length 100 --keep prompt_id --keep reward", "--dp 2 --batch-size 4 --group-by prompt_id"),
}
EXPORTS = {"trl": "trl.parquet", "hf": "hf.parquet", "megatron": "megatron.parquet", "datasets": "ds", "jsonl": "lines"}
# Their answers follow from a folder's files alone.
QUERIES = [
    "check {}",
    "check {} --max-rejected 0 --min-trained 100",
    "stats {}",
    "inspect {} --sample 1",
    "inspect {} --line 2",
    "inspect {} --rank 1 --step 0 --limit 2",
    "inspect {} --shortened --limit 1",
    "inspect {} --warnings --limit 1",
    "inspect {} --search Rome --limit 1",
]
OTHER_COMMANDS = [
    "inspect groups --sample 0 --tokens",
    "inspect tools.jsonl --tokenizer tiny --line 1",
    "report groups --out exports/report.html",
    "balance missing --dp 2",
    *(f"export groups --to {target} --out exports/{name}" for target, name in EXPORTS.items()),
]


def run(command):
    """The exit status and the result of `python -m packer COMMAND --json`, run in this process."""
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    with (
        patch.multiple(sys, argv=["packer", *command.split(), "--json"], unraisablehook=sys.unraisablehook),
        redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_module("packer", run_name="__main__")
        except SystemExit as stop:
            return {"status": stop.code, "result": json.loads(output.getvalue())}
        finally:
            signal.signal(signal.SIGINT, on_ctrl_c)


def tokenize_command(name):
    return f"tokenize {name}.jsonl --out {name} --tokenizer tiny {FOLDERS[name][0]}"


def balance_command(name):
    return f"balance {name} {FOLDERS[name][1]}"


def queries(name):
    return [query.format(name) for query in QUERIES]


def run_everything():
    """In the current folder, which holds the inputs."""
    commands = []
    for name in FOLDERS:
        commands += [tokenize_command(name), balance_command(name), *queries(name)]
    return {command: run(command) for command in commands + OTHER_COMMANDS}


def loaded(name):
    """What the loader gives rank 1, packed and padded. Tensors are cut down to what they sum to, to keep this small."""
    rows = []
    for padded in (False, True):
        dataset = packer.ShardDataset(name, 1, 2, padded=padded, proved_apart=True)
        for epoch in (0, 3):
            dataset.set_epoch(epoch)
            for row in dataset:
                inputs = {key: _summed(value) for key, value in row.inputs.items()}
                rows.append({**row._asdict(), "inputs": inputs})
    return rows


def rows_of(dataset):
    return [
        {"step": row.step, "sample_ids": row.sample_ids, "trained_tokens": row.trained_tokens}
        | {key: digest(row.inputs[key].flatten().tolist()) for key in ("input_ids", "labels")}
        for row in dataset
    ]


def digest(numbers):
    return f"{len(numbers)} numbers, {zlib.crc32(json.dumps(numbers).encode()):08x}"


def _summed(value):
    if not hasattr(value, "shape"):
        return value
    weighted = sum(place * number for place, number in enumerate(value.flatten().tolist(), 1))
    return f"{value.dtype} {list(value.shape)} {weighted}"


def read_table(path):
    return pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_stream(path.read_bytes()).read_all()


def read_rows(path):
    """Of any file that packer writes rows to."""
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    return read_table(path).to_pylist()
