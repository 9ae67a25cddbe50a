"""The way of a record, from its line to its samples. `Pipeline.run` takes a batch of records through these steps:

parse_chunk   the line to a conversation, by read/
Drafting      the conversation to a draft, by render/, with the weights of policy.py
Batch.add     the drafts of all records to samples, by encode/
_fitted       a sample that is too long, or would lose reasoning, to others, by fit.py
_with_loss    the samples to flat arrays, with their last weights; chunk.py stores those
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, cast

import numpy as np

from packer.arrays import sums_of
from packer.encode.batch import Batch, SampleRef
from packer.encode.encoder import Encoder
from packer.errors import InvalidRecord, OfNoUse, PackerError, record_at
from packer.model import (
    AS_GIVEN,
    Content,
    Conversation,
    Draft,
    Json,
    MossConversation,
    PlainText,
    Preference,
    Pretokenized,
    Samples,
)
from packer.options import Settings, TrainOn
from packer.read.chunks import Chunk, records_of
from packer.read.edits import edited, loses_last_answer, results_in_questions
from packer.read.images import require_no_placeholder
from packer.read.moss import as_messages, as_moss
from packer.read.records import hash_of_record, parse_preference, parse_record
from packer.read.transcript import ReadOptions
from packer.render import written
from packer.render.dialect import has_loose_ids
from packer.render.moss import MossRenderer
from packer.render.picker import Picker
from packer.render.plain import PROMPT, given_draft, text_draft
from packer.render.spellings import Cutter
from packer.render.template import Template
from packer.store.images import Inbox, read_vision
from packer.store.kept import TASK_FIELDS, kept_values, require_all
from packer.store.tokenizer import Vocabulary
from packer.tokenizing.fit import ChatFit, Fitting, fit_moss, fit_text, fit_whole, too_long
from packer.tokenizing.job import Job
from packer.tokenizing.pairs import share_prompts
from packer.tokenizing.policy import weigh_samples, weighed
from packer.warning_table import Warn

if TYPE_CHECKING:
    from packer.images.drafts import Images

IMAGE_BYTES = 8 << 10  # about the text of an image's tokens
BATCH_BYTES = 1 << 20  # what is encoded at once stays in the processor's cache
GROUP = "group"  # `--keep group` names the record of each sample, where a record of several has no such field
CHOSEN_FIRST = [{TASK_FIELDS["dpo"]: True}, {TASK_FIELDS["dpo"]: False}]


@dataclass(slots=True)
class Record:
    source: str
    line: int
    size: int  # in bytes
    hash: int | None = None  # of its value, if it could be read
    fields: Json = field(default_factory=dict)  # those that --keep names
    content: Content | list[Pretokenized] | None = None  # a list gives one sample each
    sample_fields: list[Json] | None = None  # for each sample of a list or a pair, the kept values that are its own
    refusal: InvalidRecord | OfNoUse | None = None  # why it gives no sample
    weight: float = 1
    train_on: str = AS_GIVEN
    markup: str = "none"
    drafts: list[Draft] = field(default_factory=list)
    samples: list[SampleRef] = field(default_factory=list)
    changes: set[str] = field(default_factory=set)  # the reasons, which are counted if the record is kept


class Pipeline:
    def __init__(self, job: Job, encoder: Encoder) -> None:
        self._settings = job.settings
        self.encoder, self._template_name = encoder, job.template_name
        self._drafting = Drafting(job, encoder.vocabulary)
        self._counts: Counter = Counter()

    def run(self, chunk: Chunk, counts: Counter, inbox: Inbox) -> Iterator[tuple[list[Record], Samples | None]]:
        """For each batch, its records and their samples. Without --skip-invalid, it may end at an invalid record."""
        self._counts = counts
        self.encoder.start_chunk()
        self._drafting.start_chunk(counts, inbox)
        records: list[Record] = []
        size = 0
        for record in parse_chunk(chunk, self._settings, counts):
            records.append(record)
            size += record.size + (IMAGE_BYTES if self._drafting.vision and _has_images(record.content) else 0)
            if isinstance(record.refusal, InvalidRecord) and not self._settings.skip_invalid:
                break
            if not record.refusal:
                try:
                    record.drafts = self._drafting.drafts(record)
                except (InvalidRecord, OfNoUse, PackerError) as error:
                    _refuse(record, error)
            if size > BATCH_BYTES:
                yield records, self._samples_of(records)
                records, size = [], 0
        yield records, self._samples_of(records)
        counts["texts_by_reference"] += self.encoder.handed_over

    def _samples_of(self, records: list[Record]) -> Samples | None:
        batch, drafted = Batch(self.encoder), [record for record in records if record.drafts]
        # Most records are done with their first sample. The others ask for more drafts, which are encoded in rounds.
        trains_every_turn = not (self._settings.split_turns or self._settings.train_on == "last")
        waiting: list[tuple[Record, Fitting, list[Draft]]] = []
        for record, wholes in zip(drafted, _encode(batch, [record.drafts for record in drafted]), strict=True):
            fits = len(wholes) == 1 and wholes[0].length <= self._settings.max_length
            outline = wholes[0].outline
            if fits and trains_every_turn and not (outline.is_rough or outline.lost_reasoning):
                record.samples = wholes
            else:
                waiting += _advance(record, self._fitted(record, wholes, batch), None)
        while waiting:
            replies = zip(waiting, _encode(batch, [drafts for _, _, drafts in waiting]), strict=True)
            waiting = [more for (record, fit, _), samples in replies for more in _advance(record, fit, samples)]
        return self._with_loss(records, batch)

    def _fitted(self, record: Record, wholes: list[SampleRef], batch: Batch) -> Fitting:
        content, whole, redraft = record.content, wholes[0], self._drafting.chat_draft
        if isinstance(content, Preference):
            return (yield from fit_whole(content, redraft, wholes, self._settings, self._template_name))
        if isinstance(content, MossConversation):
            return fit_moss(whole, batch, self._settings)
        if isinstance(content, Conversation):
            samples = yield from ChatFit(content, redraft, whole, self._settings).samples(batch)
            if len(samples) > 1 and not self._settings.split_turns:
                record.changes.add("split_for_reasoning")
            return samples
        if isinstance(content, PlainText) and whole.length > self._settings.max_length:
            return (yield from fit_text(whole, batch, self._settings))
        return wholes

    def _with_loss(self, records: list[Record], batch: Batch) -> Samples | None:
        """Gather and weigh the samples of the records, and take out those with no trained token."""
        kept = [record for record in records if record.samples]
        if not kept:
            return None
        samples = batch.gather([sample for record in kept for sample in record.samples])
        weigh_samples(samples, [record.weight for record in kept for _ in record.samples], self._settings.weights)
        if (vision := self._drafting.vision) and _refuse_stray_tokens(kept, samples, vision.token_id):
            return self._with_loss(kept, batch)
        if self._settings.task == "dpo" and (useless := list(share_prompts(samples))):
            for pair, refusal in useless:
                _refuse(kept[pair], refusal)
            return self._with_loss(kept, batch)
        has_loss = samples.have_loss()
        if has_loss.all():
            return samples
        flags = iter(has_loss.tolist())
        for record in kept:
            self._keep_useful(record, [sample for sample in record.samples if next(flags)])
        return self._with_loss(kept, batch)

    def _keep_useful(self, record: Record, useful: list[SampleRef]) -> None:
        turns_cut, useless = record.samples[-1].turns_cut, len(record.samples) - len(useful)
        # A group of rollouts is whole or gone, since one that lost a member would have biased advantages.
        if not useful or (useless and isinstance(record.content, list)):
            where = " in the turns that fit --max-length" if turns_cut else ""
            where = " in one of its samples" if useful else where
            _refuse(record, OfNoUse("nothing_trained", f"no token has loss{where}."))
            return
        last = record.samples[-1]  # which holds the count of what was cut
        useful[-1].turns_cut = turns_cut
        useful[-1].full_length = useful[-1].length + last.full_length - last.length
        record.samples = useful
        self._counts["turns_without_loss"] += useless


def parse_chunk(chunk: Chunk, settings: Settings, counts: Counter) -> Iterator[Record]:
    options = ReadOptions(settings.columns, settings.keep, settings.strip)
    has_edits = bool(settings.strip or settings.system)
    findings: set[str] = set()
    for source, line, size, value in records_of(chunk):
        record = Record(source, line, size)
        try:
            if isinstance(value, InvalidRecord):
                raise value
            record.hash = hash_of_record(value)
            if settings.keep:
                record.fields = kept_values(value, settings.keep)
            if settings.task == "sft":
                content = parse_record(value, options, findings)
            else:
                content = _preference(record, value, settings, options, findings)
            record.weight = (content[0] if isinstance(content, list) else content).weight
            if isinstance(content, list):
                _share_out_fields(record, content, settings.keep)
            elif settings.keep:
                require_all(record.fields, settings.keep)
            if isinstance(content, (Conversation, MossConversation)):
                if has_edits:
                    if settings.needs_last_answer and loses_last_answer(content, settings.strip):
                        raise OfNoUse("nothing_trained", "--strip leaves nothing of its last answer.")
                    content = edited(content, settings.strip, settings.system, findings)
                if settings.train_on == "dialogue" and isinstance(content, Conversation):
                    content.muted |= results_in_questions(content)
                content = _in_markup(content, settings.chat_template, counts)
            record.content = content
            for finding in findings:
                counts[finding] += 1
        except (InvalidRecord, OfNoUse) as refusal:
            record.refusal = refusal.with_traceback(None)
        findings.clear()
        yield record


class Drafting:
    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self._job, self._settings = job, job.settings
        self._facts, self._vocabulary_size = vocabulary.facts, len(vocabulary)
        self._train_on: TrainOn = job.settings.train_on or "assistant"
        self._reads_markup = job.settings.special_text != "text"
        self.vision = read_vision(job.tokenizer_folder)

    def start_chunk(self, counts: Counter, inbox: Inbox) -> None:
        self._counts, self._inbox = counts, inbox
        if "_templates" in vars(self):
            self._templates.start_chunk()

    def drafts(self, record: Record) -> list[Draft]:
        """Of the whole record. Only a pair, or one that holds several rollouts, has more than one."""
        content = record.content
        if isinstance(content, Conversation):
            record.content, draft = self._of_conversation(record, content)
            if content.variables:
                self._count_unread_variables(content)
            return [draft]
        if isinstance(content, MossConversation):
            record.train_on = train_on = self._settings.train_on or "dialogue"
            record.markup = "moss"
            return [weighed(self._moss.draft(content), train_on, content.muted, content.weights)]
        if isinstance(content, PlainText):
            record.train_on = "all"
            return [self._of_text(record, content.text)]
        if isinstance(content, Preference):
            return self._of_preference(record, content)
        assert content is not None
        return [self._of_ids(given) for given in (content if isinstance(content, list) else [content])]

    def chat_draft(self, conversation: Conversation, may_be_rough: bool, template: Template | None = None) -> Draft:
        template = template or self._templates.of(conversation)
        draft = template.draft(conversation, may_be_rough)
        draft = weighed(draft, self._train_on, conversation.muted, conversation.weights)
        return self._images.expanded(draft, conversation, template) if conversation.images else draft

    def _of_conversation(self, record: Record, conversation: Conversation) -> tuple[Conversation, Draft]:
        """The conversation less the markup that it has written itself, and its draft. Most pass unchanged."""
        record.train_on, record.markup = self._train_on, "template"
        messages = conversation.messages
        needs_answer = not messages or self._settings.split_turns or self._train_on in ("assistant", "last")
        if needs_answer and "assistant" not in map(itemgetter("role"), reversed(messages)):
            raise OfNoUse("nothing_trained", "it has no assistant message.")
        if conversation.images:
            self._images.read(conversation, record.source, self._inbox)
        elif self.vision:
            require_no_placeholder(conversation)
        template = self._templates.of(conversation)
        if self._reads_markup:
            # To say nothing may be the very fault that a rejected answer shows.
            bare = written.without_stop_markers(conversation, template, mutes_empty=self._settings.task == "sft")
            if written.has_marked_up_prompt(bare, template):
                if bare.images:
                    raise InvalidRecord("bad_image", "it has an image, and a prompt in the model's markup already.")
                record.changes.add("already_in_markup")
                draft = written.marked_up_draft(bare, template)
                return bare, weighed(draft, self._train_on, bare.muted, bare.weights)
            if bare is not conversation:
                record.changes.add("stop_marker_removed")
                conversation = bare
        moved = written.with_thoughts_apart(conversation) if template.dialect.needs_thought_apart else conversation
        if moved is not conversation:
            record.changes.add("thought_moved")
            conversation = moved
        if template.dialect.needs_strict_ids and has_loose_ids(messages):
            record.changes.add("call_ids_rewritten")
        # Hardly any draft is rough. One that is gets drafted again, once fit.py knows how much of it fits.
        return conversation, self.chat_draft(conversation, may_be_rough=True, template=template)

    def _of_preference(self, record: Record, preference: Preference) -> list[Draft]:
        record.train_on, drafts = self._train_on, []
        for index, side in enumerate(preference.sides):
            if isinstance(side, PlainText):
                drafts.append(self._of_text(record, side.text, preference.plain_prompt))
            else:
                preference.sides[index], draft = self._of_conversation(record, side)
                drafts.append(draft)
        if isinstance(preference.sides[0], Conversation):
            self._count_unread_variables(preference.sides[0])
        return drafts

    def _of_text(self, record: Record, text: str, prompt: str = "") -> Draft:
        markers = None
        if self._reads_markup and written.STARTS_WITH_TAG.match(text):
            template = self._templates.default if "default" in self._job.templates else None
            if written.is_in_markup(text, template):
                record.changes.add("already_in_markup")
                markers = template.endings if template else ()
        return weighed(text_draft(text, prompt, self._facts, self._cutter, markers), "all", muted={PROMPT})

    def _of_ids(self, given: Pretokenized) -> Draft:
        ids, weights = given.ids, given.weights
        if not len(ids):
            raise OfNoUse("nothing_trained", "it has no tokens.")
        if len(ids) > self._settings.max_length:
            raise too_long("it has", len(ids), len(ids), self._settings)
        ends = np.append(np.flatnonzero(weights[1:] != weights[:-1]) + 1, len(ids))
        draft = given_draft(ids, ends, [Warn.unknown_ids] if ids.max() >= self._vocabulary_size else [])
        draft.outline.weights[:] = weights[ends - 1]
        return draft

    def _count_unread_variables(self, conversation: Conversation) -> None:
        for name in conversation.variables or ():
            if name not in self._templates.of(conversation).names_read:
                self._counts.update(f"{kind}:chat_template_kwargs.{name}" for kind in ("unread", "not_in_template"))

    @cached_property
    def _templates(self) -> Picker:
        job, settings = self._job, self._settings
        if "default" not in job.templates:
            raise PackerError(
                f"the record needs a chat template, and {settings.tokenizer} has none.",
                "For a base model, pass --chat-template chatml --add-tokens. Or name a template with --chat-template.",
            )
        return Picker(partial(job.template, facts=self._facts), "tool_use" in job.templates)

    @cached_property
    def _images(self) -> "Images":
        if self.vision is None:
            detail = f"it holds an image, and {self._settings.tokenizer} has no processor for images."
            raise InvalidRecord("not_text", detail, "Name a model for images with --tokenizer, or remove the record")
        from packer.images.drafts import Images

        return Images(self._job.tokenizer_folder, self.vision, self._settings)

    @cached_property
    def _moss(self) -> MossRenderer:
        return MossRenderer(self._facts, self._settings.special_text or "token")

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self._facts, spelled_is_text=self._settings.special_text != "token")


def _preference(
    record: Record, value: object, settings: Settings, options: ReadOptions, findings: set[str]
) -> Preference:
    preference = parse_preference(value, settings.task, options, findings)
    if settings.task == "dpo":
        record.sample_fields = CHOSEN_FIRST
    else:
        record.fields[TASK_FIELDS["kto"]] = preference.label
    if settings.strip or settings.system:
        for index, side in enumerate(preference.sides):
            if isinstance(side, Conversation):
                preference.sides[index] = cast(Conversation, edited(side, settings.strip, settings.system, findings))
    return preference


def _share_out_fields(record: Record, samples: list[Pretokenized], keep: list[str]) -> None:
    """A kept list with one value for each sample, or for each token of a packed row, is dealt out to the samples."""
    if GROUP in keep:
        record.fields.setdefault(GROUP, f"{record.source}:{record.line}")
    edges = list(accumulate((len(sample.ids) for sample in samples), initial=0))
    dealt = {}
    for name, value in record.fields.items():
        if isinstance(value, list) and len(value) == len(samples):
            dealt[name] = value
        elif isinstance(value, list) and len(value) == edges[-1]:
            dealt[name] = [value[start:end] for start, end in pairwise(edges)]
    shared = {name: value for name, value in record.fields.items() if name not in dealt}
    own = [{name: values[index] for name, values in dealt.items()} for index in range(len(samples))]
    for fields in own:
        require_all(kept_values(shared | fields, keep), keep)
    if dealt:
        record.fields, record.sample_fields = shared, own


def _in_markup(content: Conversation | MossConversation, chat_template: str | None, counts: Counter) -> Content:
    """As the markup that --chat-template names takes it."""
    if isinstance(content, Conversation):
        if content.images and chat_template == "moss":
            raise InvalidRecord("not_text", "it holds an image, which MOSS's markup has no place for.")
        return as_moss(content) if chat_template == "moss" else content
    if content.turns_left_out:
        counts["turns_past_num_turns"] += content.turns_left_out
    return content if chat_template in (None, "moss") else as_messages(content)


def _has_images(content: object) -> bool:
    first = content.sides[0] if isinstance(content, Preference) else content
    return isinstance(first, Conversation) and bool(first.images)


def _refuse_stray_tokens(records: list[Record], samples: Samples, token_id: int) -> bool:
    """Whether some record has image tokens with no pixels, as one that brings its own ids may."""
    counts = iter(sums_of(samples.ids == token_id, samples.lengths).tolist())
    for record in records:
        if sum([next(counts) != sum(image.tokens for image in sample.outline.images) for sample in record.samples]):
            _refuse(
                record, InvalidRecord("bad_image", f"it has the image token, id {token_id}, where no image stands.")
            )
    return any(record.refusal for record in records)


def _encode(batch: Batch, draft_lists: list[list[Draft]]) -> list[list[SampleRef]]:
    if not draft_lists:
        return []
    samples = batch.add([draft for drafts in draft_lists for draft in drafts])
    if len(samples) == len(draft_lists):
        return [[sample] for sample in samples]
    remaining = iter(samples)
    return [[next(remaining) for _ in drafts] for drafts in draft_lists]


def _advance(
    record: Record, fitting: Fitting, samples: list[SampleRef] | None
) -> list[tuple[Record, Fitting, list[Draft]]]:
    """Run a fitting until it asks for more drafts to be encoded, which are returned, or ends."""
    try:
        return [(record, fitting, fitting.send(samples))]  # type: ignore[arg-type]
    except StopIteration as finished:
        record.samples = finished.value
    except (InvalidRecord, OfNoUse) as refusal:
        _refuse(record, refusal)
    return []


def _refuse(record: Record, error: InvalidRecord | OfNoUse | PackerError) -> None:
    if isinstance(error, PackerError):  # no other record would fare better
        raise PackerError(f"{record_at(record.source, record.line)}: {error.args[0]}", error.args[1]) from None
    record.refusal, record.samples = error.with_traceback(None), []
