"""Slow, obvious versions of what packer does to words with NumPy."""

import re

import numpy as np

import packer
from packer.audit.find.findings import features_in
from packer.audit.find.texts import spans_in
from packer.store.tokens import TokensFolder
from tests.support import write_jsonl

ONE_WORD = "\u3041-\u30fa\u30fc\u3400-\u9fff"


def words(text):
    return re.findall(f"[{ONE_WORD}]|[^\\W_{ONE_WORD}]+", re.sub(r" ['’](?=[a-z]{1,2}\b)|['’]", "", text).casefold())


def grams(text, size):
    folded = words(text)
    return set(zip(*(folded[start:] for start in range(size)), strict=False))


def shared(later, earlier):
    own = grams(later, 5)
    return len(own & grams(earlier, 5)) / len(own)


def own_grams(question, questions):
    """Each is a tuple of words."""
    folded, whole = words(question), grams(question, 8)
    uses = {gram: sum(gram in grams(other, 8) for other in set(questions)) for gram in whole}
    common = [start for start in range(len(folded)) if uses.get(tuple(folded[start : start + 8]), 0) >= 3]
    own = ["|" if any(start <= at < start + 8 for start in common) else word for at, word in enumerate(folded)]
    runs = " ".join(own).split("|")
    size = min(max(len(words(run)) for run in runs), 8)
    if common and size < 4:
        along = [uses[tuple(folded[start : start + 8])] for start in range(len(folded) - 7)]
        varying = [start for start, count in enumerate(along) if count < max(along)] or range(len(along))
        first = varying[0] + 7 if varying[0] else 0
        last = varying[-1] if varying[-1] < len(along) - 1 else len(folded) - 1
        around = {tuple(folded[at : at + 8]) for at in range(varying[0], varying[-1] + 1) if last - 7 <= at <= first}
        return around or {tuple(folded[first : last + 1])}
    return set().union(*(grams(run, size) for run in runs))


def holds(text, own):
    found = [gram in grams(text, len(gram)) and (len(gram) >= 4 or gram == tuple(words(text))) for gram in own]
    return 2 * sum(found) > len(own)


def duplicates_in(folder, features):
    return features.earlier("duplicate", TokensFolder(folder / "packed"))


def near_duplicates_in(folder, features):
    return features.earlier("near_duplicate", TokensFolder(folder / "packed"))


def questions_in(folder, questions):
    tokens = TokensFolder(folder / "packed")
    parts = [spans for batch in tokens.batches() for spans in spans_in(batch, tokens.vocabulary)]
    return np.concatenate([questions.held_in(spans) for spans in parts])


def features_for(folder, records, **options):
    """Those of the samples that tokenize makes of the records."""
    packer.tokenize(write_jsonl(folder / "data.jsonl", records), out=folder / "packed", workers=1, **options)
    return features_in(TokensFolder(folder / "packed"), signed=True)
