"""Step time on two CPU ranks: the same samples shuffled and padded, shuffled and flattened, and as packer's shards."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.corpus import write_corpus
from benchmarks.process import Line, packer, python
from packer.options import DEFAULT_TOKENIZER
from packer.store.arrow import flat
from packer.store.tokens import TokensFolder, batch_labels

BATCH_SIZE, STEPS, VOCABULARY = 4, 24, 512
REAL_STEPS, SAMPLES = 6, Path(__file__).parent.parent / "sample_data"


def measure(folder: Path) -> Iterator[Line]:
    out = folder / "training"
    packer("tokenize", write_corpus(folder, "moss", 2 * BATCH_SIZE * STEPS), "--out", out)
    packer("balance", out, "--dp", 2, "--batch-size", BATCH_SIZE, "--drop-last")
    launch = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    seconds = python([*launch, "-m", "benchmarks.training", out]).json()
    for name, own in seconds.items():
        yield f"step time, {name}", f"{1000 * own:.0f} ms, {own / seconds['packer']:.2f} times packer's", "", None


def real_run(folder: Path) -> Iterator[Line]:
    """SmolLM2-135M on two sources of the sample data, with the loss of each on the validation part."""
    import trl

    from packer import trainers

    sources = {name: {"path": str(SAMPLES / f"{name}.jsonl"), "share": 0.5} for name in ("chat", "moss")}
    sources["moss"]["strip"] = ["reasoning", "tools"]
    recipe = {"tokenizer": DEFAULT_TOKENIZER, "max_length": 256, "sources": sources, "validation": 0.05}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"balance": {"dp": 1, "batch_size": 4}}))
    packer("build", folder / "recipe.yaml", "--out", folder / "mixture")
    settings = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    args = trl.SFTConfig(str(folder / "run"), max_steps=REAL_STEPS, learning_rate=1e-4, **settings)
    trainer = trainers.SFTTrainer(DEFAULT_TOKENIZER, args, train_dataset=folder / "mixture")
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    for name in (f"eval_loss/{source}" for source in sources):
        figure = f"from {before[name]:.3f} to {after[name]:.3f}"
        yield f"{name}, in {REAL_STEPS} steps", figure, "it falls", after[name] < before[name]


def small_model(vocabulary: int = VOCABULARY):
    import torch
    from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

    def by_sample(module, query, key, value, mask, cu_seq_lens_q=None, **_):
        """Flash attention's cost on CPU. The stock kernels would compute the masked pairs of a flattened row too."""
        sizes = [query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
        parts = zip(*(tensor.split(sizes, 2) for tensor in (query, key, value)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*part, is_causal=True) for part in parts], 2).transpose(1, 2), None

    AttentionInterface.register("by_sample", by_sample)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=vocabulary, attn_implementation="by_sample", use_cache=False, **sizes)
    )


@contextmanager
def process_group() -> Iterator[None]:
    """Must outlive DDP. If DDP frees the group, it holds the GIL while gloo's threads wait for it, and hangs."""
    import torch.distributed as dist

    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def _run_rank(out: Path) -> None:
    import torch
    import torch.distributed as dist
    from transformers import DataCollatorWithFlattening

    from packer import ShardDataset

    def padded(samples: list[dict]) -> dict:
        columns = {name: [torch.tensor(sample[name]) for sample in samples] for name in ("input_ids", "labels")}
        pad = torch.nn.utils.rnn.pad_sequence
        return {"input_ids": pad(columns["input_ids"], True), "labels": pad(columns["labels"], True, -100)}

    def sample_of(row: pa.RecordBatch) -> dict:
        return {"input_ids": flat(row.column("input_ids")).tolist(), "labels": batch_labels(row).tolist()}

    rows, tokens = list(ShardDataset(out)), TokensFolder(out)
    planned = [number for rank in (0, 1) for row in ShardDataset(out, rank, 2) for number in row.sample_ids]
    dealt = np.random.default_rng(0).permutation(planned).reshape(-1, 2, BATCH_SIZE)[:, dist.get_rank()]
    batches = [[sample_of(tokens.sample(number)) for number in step] for step in dealt]
    ways = {
        "shuffled and padded": list(map(padded, batches)),
        "shuffled and flattened": list(map(DataCollatorWithFlattening(return_flash_attn_kwargs=True), batches)),
        "packer": [row.inputs for row in rows],
    }
    model = torch.nn.parallel.DistributedDataParallel(small_model())
    seconds = dict.fromkeys(ways, 0.0)
    # The ways take turns, so that a slow spell of the machine falls on all. The first round only warms up.
    for turn, step in enumerate([0, *range(len(rows))]):
        for name, steps in ways.items():
            ids, labels = steps[step]["input_ids"], steps[step]["labels"]
            inputs = {
                **steps[step],
                "input_ids": ids % VOCABULARY,
                "labels": labels.where(labels < 0, labels % VOCABULARY),
            }
            dist.barrier()
            start = time.perf_counter()
            model(**inputs).loss.backward()
            seconds[name] += (time.perf_counter() - start) / len(rows) * (turn > 0)
    if dist.get_rank() == 0:
        print(json.dumps(seconds))


if __name__ == "__main__":
    with process_group():
        _run_rank(Path(sys.argv[1]))
