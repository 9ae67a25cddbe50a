"""A record's whole sample to the samples that fit --max-length.

A conversation that is too long has to be rendered again. So that is a generator, which yields drafts and is sent their
samples: the drafts of many records are encoded at once, however many tries each needs.
"""

from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from packer.encode.batch import Batch, SampleRef
from packer.errors import InvalidRecord, OfNoUse
from packer.model import Conversation, Draft, Preference
from packer.options import Settings
from packer.render.losses import not_rendered, way_out
from packer.render.plain import given_draft
from packer.tags import is_result
from packer.tokenizing.policy import weighed
from packer.warning_table import Warn

Fitting = Generator[list[Draft], list[SampleRef], list[SampleRef]]
Redraft = Callable[[Conversation, bool], Draft]  # takes whether the draft may be rough


def too_long(what: str, length: int, full_length: int, settings: Settings) -> OfNoUse:
    return OfNoUse("nothing_fits", f"{what} {length:,} tokens, over --max-length {settings.max_length}.", full_length)


def fit_moss(whole: SampleRef, batch: Batch, settings: Settings) -> list[SampleRef]:
    """Its fields are encoded on their own, so its first turns are a start of the whole."""
    last_spans = whole.outline.turn_ends.tolist()
    lengths = batch.span_ends(whole)[whole.outline.turn_ends].tolist()
    kept = sum(length <= settings.max_length for length in lengths)
    if not kept:
        raise too_long("its first turn ends at", lengths[0], whole.length, settings)
    if kept < len(lengths) and settings.needs_last_answer:
        raise too_long("its last answer ends at", lengths[-1], whole.length, settings)
    samples = []
    for turn in range(kept) if settings.split_turns else [kept - 1]:
        spans, length = last_spans[turn] + 1, lengths[turn]
        first_trained = (
            last_spans[turn - 1] + 1 if turn and (settings.split_turns or settings.train_on == "last") else 0
        )
        samples.append(replace(whole, spans=spans, length=length, full_length=length, first_trained=first_trained))
    samples[-1].full_length, samples[-1].turns_cut = whole.length, len(lengths) - kept
    return samples


def fit_text(whole: SampleRef, batch: Batch, settings: Settings) -> Fitting:
    """Plain text becomes several samples, and no token is lost."""
    if settings.max_length < 3:
        raise too_long("it has", whole.length, whole.length, settings)
    gathered = batch.gather([whole])
    ids = gathered.ids
    starts = list(range(0, len(ids), settings.max_length))
    starts[-1] = min(starts[-1], len(ids) - 2)  # a sample of one token would have no loss
    warnings = [Warn(warning) for _, _, warning in gathered.warnings.tolist()]
    drafts = []
    for part in np.split(ids, starts[1:]):
        drafts.append(weighed(given_draft(part, np.array([len(part)]), warnings), "all", muted=set()))
        warnings = []  # they are counted once, with the first part
    return (yield drafts)


def fit_whole(
    preference: Preference, redraft: Redraft, wholes: list[SampleRef], settings: Settings, template: str
) -> Fitting:
    """A verdict is about all of an answer and about no other, so nothing is cut."""
    lengths = [whole.length for whole in wholes]
    if (longest := max(lengths)) > settings.max_length:
        whose = "it" if len(wholes) == 1 else ("its chosen sample", "its rejected sample")[lengths.index(longest)]
        raise too_long(f"{whose} has", longest, longest, settings)
    lost = [answer for whole in wholes for answer in whole.outline.lost_reasoning]
    if lost and settings.split_turns is not False:
        raise not_rendered(template, f"drops the reasoning of messages[{lost[0]}]", way_out("reasoning"))
    if any(whole.outline.is_rough for whole in wholes):
        return (yield [redraft(side, False) for side in preference.sides if isinstance(side, Conversation)])
    return wholes


class ChatFit:
    """Keeps whole turns while they fit. A shortened conversation is rendered again, as the model would see it."""

    def __init__(self, conversation: Conversation, redraft: Redraft, whole: SampleRef, settings: Settings) -> None:
        self._conversation, self._redraft, self._whole, self._settings = conversation, redraft, whole, settings
        self._messages = conversation.messages
        self._turns = whole.outline.turns
        loses_reasoning = bool(whole.outline.lost_reasoning) and settings.train_on != "last"
        self._splits = loses_reasoning if settings.split_turns is None else settings.split_turns
        self._length_tried = whole.length
        self._refusals: dict[int, InvalidRecord] = {}  # by the number of messages

    def samples(self, batch: Batch) -> Fitting:
        whole, settings, turns = self._whole, self._settings, self._turns
        if whole.length <= settings.max_length and not self._splits:
            return (yield from self._with_own_loss({len(self._messages): whole}))
        if not turns:
            raise too_long("it has", whole.length, whole.length, settings)

        span_ends = batch.span_ends(whole)
        fitting, whole_turns = yield from self._whole_turns(span_ends)
        first_count = self._after_results(turns[0][-1])
        if not fitting or (self._splits and first_count not in fitting and first_count not in self._refusals):
            fitting = (yield from self._cut_first_turn(span_ends)) | fitting
        self._require_enough(fitting)
        samples = yield from self._with_own_loss(fitting)

        has_unanswered_end = self._after_results(turns[-1][-1]) < len(self._messages)
        if turns_cut := len(turns) - whole_turns + has_unanswered_end:
            samples[-1].full_length, samples[-1].turns_cut = max(whole.length, samples[-1].length), turns_cut
        return samples

    def _whole_turns(
        self, span_ends: np.ndarray
    ) -> Generator[list[Draft], list[SampleRef], tuple[dict[int, SampleRef], int]]:
        """The samples that end on a whole turn, by their number of messages, and how many turns they train."""
        fitting: dict[int, SampleRef] = {}
        trained = 0
        for number in reversed(range(len(self._turns))):
            last_answer = self._turns[number][-1]
            if not self._may_fit(last_answer, span_ends):
                continue
            count = self._after_results(last_answer)
            if sample := (yield from self._try(count)):
                fitting = {count: sample, **fitting}
                if not self._splits:
                    return fitting, number + 1
            trained += count in fitting or self._is_trained_later(number, fitting)
        return fitting, trained

    def _is_trained_later(self, turn: int, fitting: dict[int, SampleRef]) -> bool:
        """A turn at which the template refuses to end, such as a greeting, is trained in the next turn's sample."""
        counts = (self._after_results(later[-1]) for later in self._turns[turn:])
        return next((count for count in counts if count not in self._refusals), None) in fitting

    def _cut_first_turn(self, span_ends: np.ndarray) -> Generator[list[Draft], list[SampleRef], dict[int, SampleRef]]:
        """End an agent's run after its last answer that fits, if any does."""
        answers = self._turns[0]
        fitting, low, high = {}, 0, max(1, sum(self._may_fit(answer, span_ends) for answer in answers))
        while low < high:
            middle = (low + high) // 2
            if sample := (yield from self._try(answers[middle] + 1)):
                fitting, low = {answers[middle] + 1: sample}, middle + 1
            else:
                high = middle
        return fitting

    def _may_fit(self, answer: int, span_ends: np.ndarray) -> bool:
        """Rendered as the last, an answer ends no sooner than it does in the whole."""
        return span_ends[self._whole.outline.answer_ends[answer]] <= self._settings.max_length

    def _try(self, count: int) -> Generator[list[Draft], list[SampleRef], SampleRef | None]:
        """The sample of the first `count` messages, if the template takes them and it fits."""
        sample = self._whole
        if count < len(self._messages):
            try:
                draft = self._draft(count)
            except InvalidRecord as refusal:  # such as a greeting with no question; the record itself is valid
                self._refusals[count] = refusal
                return None
            (sample,) = yield [draft]
        self._length_tried = sample.length
        if sample.length > self._settings.max_length:
            return None
        if not sample.outline.lost_reasoning or self._settings.split_turns is False:
            return sample
        # gpt-oss drops the thoughts before calls once the reply follows, so they need a sample that fits too.
        lost = max(sample.outline.lost_reasoning)
        is_in_last_turn = lost >= max(turn[0] for turn in self._turns if turn[0] < count)
        if is_in_last_turn and not (yield from self._try(lost + 1)):
            return sample if lost + 1 in self._refusals else None
        return sample

    def _require_enough(self, fitting: dict[int, SampleRef]) -> None:
        settings, full_length = self._settings, self._whole.length
        if not fitting and self._refusals:
            cause = self._refusals[min(self._refusals)].detail
            detail = (
                f"it has {full_length:,} tokens, over --max-length {settings.max_length}, and once it is cut {cause}"
            )
            raise OfNoUse("nothing_fits", detail, full_length)
        if not fitting:
            raise too_long("its first answer ends at", self._length_tried, full_length, settings)
        if settings.needs_last_answer and max(fitting) <= self._turns[-1][-1]:
            raise too_long("with its last answer it has", full_length, full_length, settings)

    def _with_own_loss(self, fitting: dict[int, SampleRef]) -> Fitting:
        """Each answer has loss in one sample. One whose reasoning the template drops there ends a sample of its own."""
        samples = []
        for count, sample in fitting.items():
            context = self._last_answer_without_loss(count)
            parts = [(count, sample)]
            while self._settings.split_turns is not False:
                lost = max(sample.outline.lost_reasoning, default=context)
                if lost <= context:
                    break
                sample = yield from self._ending_on(lost)
                parts.insert(0, (lost + 1, sample))
            for count, sample in parts:
                if sample.outline.is_rough:
                    (sample,) = yield [self._draft(count, may_be_rough=False)]
                sample.first_trained = sample.outline.answer_ends[context] + 1 if context >= 0 else 0
                samples.append(sample)
                context = count - 1
        return samples

    def _last_answer_without_loss(self, count: int) -> int:
        """In the sample of the first `count` messages; -1 if it trains them all."""
        if not (self._splits or self._settings.train_on == "last"):
            return -1
        earlier = [turn[-1] for turn in self._turns if turn[0] < count][:-1]
        while self._splits and earlier and self._after_results(earlier[-1]) in self._refusals:
            earlier.pop()
        return earlier[-1] if earlier else -1

    def _ending_on(self, answer: int) -> Generator[list[Draft], list[SampleRef], SampleRef]:
        """As the last message, an answer keeps its reasoning, or the template refuses the record."""
        (sample,) = yield [self._draft(answer + 1)]
        if sample.length > self._settings.max_length:
            raise too_long(
                f"with its reasoning, messages[{answer}] ends at", sample.length, sample.length, self._settings
            )
        return sample

    def _draft(self, count: int, may_be_rough: bool = True) -> Draft:
        return self._redraft(replace(self._conversation, messages=self._messages[:count]), may_be_rough)

    def _after_results(self, answer: int) -> int:
        """How many messages there are up to an answer and the results of its calls."""
        count = answer + 1
        while count < len(self._messages) and is_result(self._messages, count):
            count += 1
        return count
