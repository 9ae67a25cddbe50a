"""Where in a rendering the model's own text starts and ends, for each assistant message."""

from typing import NamedTuple

from packer.render.marks import NAME, SPELLED
from packer.render.markup import Markup
from packer.render.rendering import Rendering, Run, Uncertain
from packer.render.starts import Starts
from packer.render.stops import Stop


class Answer(NamedTuple):
    start: int
    end: int
    message: int
    stop: str  # the marker that it ends on, if any


def find_answers(rendering: Rendering, starts: Starts, stops: tuple[Stop, Stop]) -> list[Answer]:
    """In the order of the text. A stop token that the template leaves out is appended to the rendering."""
    answers: list[Answer] = []
    cues, seen = starts.cues_before(rendering.messages), set()
    for run in rendering.answer_runs():
        if run.message in seen:  # a template may put a message's text after the results of its calls, with no header
            start = rendering.start_of(run.first)
        else:
            start = starts.start(rendering, run, answers[-1].end if answers else 0, cues[run.message])
        end, stop = _end(rendering, run, start, stops, starts.markup)
        answers.append(Answer(start, end, run.message, stop))
        seen.add(run.message)
    return answers


def _end(rendering: Rendering, run: Run, start: int, stops: tuple[Stop, Stop], markup: Markup) -> tuple[int, str]:
    text, limit = rendering.text, rendering.start_of(run.after)
    base = rendering.end_of(run.after - 1) if run.after > run.first else start
    in_call = run.after > run.first and rendering.origin(run.after - 1).kind in (NAME, SPELLED)
    own, other = reversed(stops) if in_call else stops
    if match := own.pattern.search(text, base, limit) or other.pattern.search(text, base, limit):
        return match.end(), match[0]
    if run.message == len(rendering.messages) - 1 and own.missing:
        rendering.text += own.missing
        rendering.appended = own.missing
        return len(rendering.text), own.missing
    if in_call:
        if (tail := rendering.tail(run.message + 1, run.after - 1, False)) is None:
            raise Uncertain
        base += len(tail[: markup.common(tail, text[base:limit])].rstrip())
    return base, ""
