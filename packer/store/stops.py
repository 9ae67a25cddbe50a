"""Where the samples of a folder teach a model to stop, and what the model's own config lacks for that.

Generation has to stop at the last token of each answer, since someone else speaks next. Markups differ in how many
such tokens they have:

    question   call <|observation|>   result   answer <|user|>   question

`tokenize` finds these stops and stores them in the manifest. A stop that is no token of the model's is a stop string.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packer.arrays import offsets_of
from packer.model import ANSWER_ROLES, Json, Role, TokenizerFacts
from packer.store.arrow import flat, sizes_of
from packer.store.tokenizer import GENERATION_CONFIG, Vocabulary
from packer.store.tokens import TokensFolder


class Endings(NamedTuple):
    stops: list[str]
    has_answers: bool


def endings_in(batch: pa.RecordBatch, vocabulary: Vocabulary) -> Endings:
    """The added tokens that end an answer, and the EOS if it ends a text with no roles."""
    ids, roles = batch.column("input_ids"), flat(batch.column("roles"))
    samples = np.arange(batch.num_rows).repeat(sizes_of(batch.column("roles")))
    lasts = offsets_of(sizes_of(ids))[samples] + flat(batch.column("role_ends")) - 1

    is_said = roles != Role.markup
    samples, roles, lasts = samples[is_said], roles[is_said], lasts[is_said]
    is_answer, ends_sample = np.isin(roles, ANSWER_ROLES), np.diff(samples, append=-1) != 0
    ends_answer = is_answer & (ends_sample | ~np.roll(is_answer, -1))

    def last_tokens(of_spans: np.ndarray) -> set[str]:
        numbers = set(flat(ids)[lasts[of_spans]].tolist())  # np.unique would import numpy.ma, in 30 ms
        return {vocabulary.piece(min(number, len(vocabulary) - 1)).decode(errors="replace") for number in numbers}

    facts = vocabulary.facts
    stops = last_tokens(ends_answer) | (last_tokens(roles == Role.unknown) & {facts.named_tokens.get("eos_token")})
    if "<|return|>" in facts.added:  # Harmony closes earlier answers as it closes a thought
        stops.discard("<|end|>")
    return Endings(sorted(stops.intersection(facts.added)), bool(ends_answer.any()))


def all_endings(parts: Iterable[Endings]) -> Endings:
    stops, have_answers = zip(*parts, strict=True)
    return Endings(sorted(set().union(*stops)), any(have_answers))


def endings_of(tokens: TokensFolder) -> Endings:
    batches = (tokens.batch(index, verified=False) for index in range(len(tokens.files)))
    return all_endings(endings_in(batch, tokens.vocabulary) for batch in batches)


def stop_tokens_of_model(facts: TokenizerFacts) -> list[str]:
    """By its own config, which cannot know of a token that packer added."""
    named = facts.stops_generation or [facts.named_tokens.get("eos_token", "")]
    return [token for token in named if token in facts.added and token not in facts.new_tokens]


def model_needs(tokens: TokensFolder) -> Json:
    """What every command says of the model: the keys that its generation config has to get, and all needs in words.

    Backticks stand around code.
    """
    stops, facts = tokens.manifest["stops"], tokens.vocabulary.facts
    if stops is None:  # an older folder
        stops = endings_of(tokens).stops
    of_model = stop_tokens_of_model(facts)
    config: Json = {}
    needs = []
    if missing := [stop for stop in stops if stop in facts.added and stop not in of_model]:
        config["eos_token_id"] = list(map(tokens.vocabulary.id_of, missing + of_model))
        needs.append(
            f"To stop at `{'` and `'.join(missing)}`, the model needs "
            f'`"eos_token_id": {config["eos_token_id"]}` in its {GENERATION_CONFIG}.'
        )
    if texts := [stop for stop in stops if stop not in facts.added and stop not in facts.stops_generation]:
        config["stop_strings"] = texts
        needs.append(
            f'`{texts[0]}` is text and no token. To stop at it, the model needs `"stop_strings": '
            f"{json.dumps(texts)}` in its {GENERATION_CONFIG}, and `generate` needs `tokenizer=`."
        )
    if facts.new_tokens:
        needs.append(f"For the added tokens, the model's embedding needs at least {facts.embedding_size:,} rows.")
    context = facts.context_length
    if context and tokens.manifest["settings"]["max_length"] > context and (longest := _longest(tokens)) > context:
        needs.append(
            f"The longest sample has {longest:,} tokens, so the model needs a longer context than its "
            f"{context:,}. Or tokenize with `--max-length {context}`."
        )
    return {"generation_config": config, "model_needs": needs}


def _longest(tokens: TokensFolder) -> int:
    batches = (tokens.batch(index, verified=False) for index in range(len(tokens.files)))
    return max(int(sizes_of(batch.column("input_ids")).max()) for batch in batches)
