"""Rows with shared prefixes, made the slow and obvious way, and what their samples give alone."""

import torch


def fold(samples):
    """Each sample is a pair of ids and labels. How many tokens each takes from the one before it."""
    counts, before = [], []
    for ids, labels in samples:
        count = 0
        while count < min(len(before), len(ids) - 1) and ids[count] == before[count] and labels[count + 1] == -100:
            count += 1
        counts.append(count)
        before = ids
    return counts


def logprobs_alone(model, ids, labels):
    """Of each token but the first, and 0 where it has no loss."""
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="none")
