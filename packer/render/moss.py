"""The MOSS recipe: the instruction and each field are encoded on their own and joined.

The spans are a BOS, the instruction, and for each field its header, its body, and what follows that.
"""

from functools import lru_cache
from itertools import chain, cycle
from operator import add

from packer.errors import OfNoUse
from packer.model import (
    MOSS_FIELDS,
    PREAMBLE,
    Draft,
    MossConversation,
    MossField,
    Piece,
    Role,
    TokenizerFacts,
    body_of,
)
from packer.options import SpecialText
from packer.render.spellings import Cutter
from packer.warning_table import Warn

OPENING_SPANS = 2
BODIES = slice(OPENING_SPANS + 1, None, 3)
SPANS_A_TURN = 3 * len(MOSS_FIELDS)
HEADERS = [field.header for field in MOSS_FIELDS]
ENDINGS = [field.marker + "\n" for field in MOSS_FIELDS]
REPLY = MOSS_FIELDS[-1]


class MossRenderer:
    def __init__(self, facts: TokenizerFacts, special_text: SpecialText) -> None:
        self._facts = facts
        self._cutter = Cutter(facts, spelled_is_text=special_text == "text")
        self._tokens_a_turn = len(self._cutter.special.findall(" ".join(HEADERS + ENDINGS)))

    def draft(self, conversation: MossConversation) -> Draft:
        instruction, turns = conversation.instruction, len(conversation.turns)
        if not turns:
            raise OfNoUse("nothing_trained", "it has no turns.")
        bos = "" if instruction.startswith(self._facts.bos) else self._facts.bos
        fields = list(chain.from_iterable(conversation.turns))
        pieces = [bos, instruction, *fields]
        is_usual = (
            all(map(str.startswith, fields, cycle(HEADERS)))
            and all(map(str.endswith, fields, cycle(ENDINGS)))
            and len(self._cutter.special.findall("".join(pieces[1:]))) == self._tokens_a_turn * turns
        )
        if is_usual:
            _, outline, of_markup = _bare_draft(turns)
            sizes = [len(bos), len(instruction), *of_markup[OPENING_SPANS:]]
            sizes[BODIES] = map(add, sizes[BODIES], map(len, fields))
            return Draft(pieces, outline, sizes)
        return self._unusual_draft(bos, instruction, fields)

    def _unusual_draft(self, bos: str, instruction: str, fields: list[str]) -> Draft:
        special = self._cutter.special
        spans = [(len(bos), Role.markup, PREAMBLE), (len(instruction), Role.system, PREAMBLE)]
        after_bos = 0 if bos else len(self._facts.bos)  # an instruction's own BOS is the token, never text
        pieces: list[Piece] = [bos, *self._cutter.pieces(instruction, [(after_bos, len(instruction))])]
        warnings = [(1, Warn.special_text)] * len(special.findall(instruction, after_bos))
        for message, (text, field) in enumerate(zip(fields, cycle(MOSS_FIELDS))):
            body_span, (start, end, _) = len(spans) + 1, body_of(text, field)
            spans += _spans(text, field, message)
            spelled = special.findall(text, start, end)
            pieces += self._cutter.pieces(text, [(start, end)]) if spelled else [text]
            warnings += [(body_span, Warn.special_text)] * len(spelled)
            if field is REPLY and not text.rstrip().endswith(REPLY.marker):
                warnings.append((body_span, Warn.no_stop_token))
        return Draft.of(pieces, spans, _turn_ends(len(fields) // len(MOSS_FIELDS)), warnings)


@lru_cache(256)
def _bare_draft(turns: int) -> Draft:
    """For fields that have their markup and spell no other token. Their lengths are still to be added."""
    spans = [(0, Role.markup, PREAMBLE), (0, Role.system, PREAMBLE)]
    for message, field in enumerate(MOSS_FIELDS * turns):
        before, _, after = _spans(f"{field.header}{field.marker}\n", field, message)
        spans += [before, (-before[0] - after[0], field.role, message), after]
    return Draft.of([], spans, _turn_ends(turns))


def _turn_ends(turns: int) -> range:
    return range(OPENING_SPANS + SPANS_A_TURN - 1, OPENING_SPANS + SPANS_A_TURN * turns, SPANS_A_TURN)


def _spans(text: str, field: MossField, message: int) -> list[tuple[int, Role, int]]:
    """A marker counts with its body, as the stop token, except after a tool result."""
    start, body_end, marker_end = body_of(text, field)
    end = body_end if field.role == Role.tool else marker_end
    return [(start, Role.markup, message), (end - start, field.role, message), (len(text) - end, Role.markup, message)]
