"""The MOSS recipe: the instruction and each field are encoded on their own and joined."""

from itertools import accumulate

from packer.choices import SpecialText, TrainOn
from packer.kinds import (
    ASSISTANT,
    MARKUP,
    MOSS_FIELDS,
    SYSTEM,
    TOOL,
    TRAINED,
    Draft,
    MossConversation,
    MossField,
    Note,
    TokenizerFacts,
)
from packer.render.spellings import any_of, split_around_spelled

STRETCHES_A_TURN = 3 * len(MOSS_FIELDS)
# Header, ending, their sizes, and the size of the stretch after the body. A marker counts with its body, as the stop
# token, except after a tool result.
FORMS = [
    (f.header, f.marker + "\n", len(f.header), len(f.marker) + 1, len(f.marker) + 1 if f.role == TOOL else 1)
    for f in MOSS_FIELDS
]


class MossRenderer:
    def __init__(self, facts: TokenizerFacts, train_on: TrainOn, special_text: SpecialText) -> None:
        self.facts = facts
        self.special = any_of(facts.special)
        self.special_text = special_text
        self.opening = [role | TRAINED * (train_on == "all") for role in (MARKUP, SYSTEM)]
        self.turn_codes = []
        for field in MOSS_FIELDS:
            for role in (MARKUP, field.role, MARKUP):
                trained = train_on == "all" or role == ASSISTANT or (train_on == "dialogue" and role != TOOL)
                self.turn_codes.append(role | TRAINED * trained)

    def draft(self, conversation: MossConversation) -> Draft:
        instruction, turns = conversation.instruction, conversation.turns
        bos = "" if instruction.startswith(self.facts.bos) else self.facts.bos
        pieces, bodies, sizes = [bos, instruction], ["", instruction], [len(bos), len(instruction)]
        for turn in turns:
            pieces += turn
            for text, field, (header, ending, head, tail, after) in zip(turn, MOSS_FIELDS, FORMS, strict=True):
                if text.startswith(header) and text.endswith(ending):
                    sizes += (head, len(text) - head - after, after)
                    bodies.append(text[head:-tail])
                else:
                    start, end, marker_end = body_of(text, field)
                    last = end if field.role == TOOL else marker_end
                    sizes += (start, last - start, len(text) - last)
                    bodies.append(text[start:end])
        turn_ends = list(range(2 + STRETCHES_A_TURN, len(sizes) + 1, STRETCHES_A_TURN))
        notes = [
            (end - 2, Note.no_stop_token)
            for end, turn in zip(turn_ends, turns, strict=True)
            if not (self.facts.has_eom and turn[-1].rstrip().endswith("<eom>"))
        ]
        draft = Draft(pieces, sizes, self.opening + self.turn_codes * len(turns), turn_ends, notes)
        if self.special.search("\n".join(bodies)):
            self._handle_spelled(draft, bodies)
        return draft

    def _handle_spelled(self, draft: Draft, bodies: list[str]) -> None:
        fields, draft.pieces = draft.pieces, []
        starts = list(accumulate(map(len, fields), initial=0))
        stretch_starts = list(accumulate(draft.sizes, initial=0))
        for index, (text, body) in enumerate(zip(fields, bodies, strict=True)):
            stretch = index if index < 2 else 3 * index - 3
            count = len(self.special.findall(body))
            draft.notes += [(stretch, Note.special_text)] * count
            pieces = [text]
            plain: list[int] = []
            if count and self.special_text == "text":
                start = stretch_starts[stretch] - starts[index]
                pieces, plain = split_around_spelled(text, self.special, [(start, start + len(body))])
            draft.plain += [len(draft.pieces) + piece for piece in plain]
            draft.pieces += pieces


def body_of(text: str, field: MossField) -> tuple[int, int, int]:
    """Where the body starts and ends, and where the marker ends. Header and marker may be missing."""
    start = text.index(field.header) + len(field.header) if text.lstrip().startswith(field.header) else 0
    end = max(start, len(text.rstrip()))
    if text.endswith(field.marker, start, end):
        return start, end - len(field.marker), end
    return start, len(text), len(text)
