"""packer.report: what `stats` says, as one HTML file that needs nothing beside it. page/ has the template."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup, escape

from packer.arguments import takes
from packer.audit import answers
from packer.audit.samples import Spelled, with_partners
from packer.audit.stats import Survey, worst_step
from packer.errors import plural, record_at
from packer.model import Json, Role
from packer.options import Report
from packer.store.builds import on_disk
from packer.store.images import ImageStore
from packer.store.manifest import BLANK_SEAL, require_sealed_or_free, seal
from packer.store.staging import staging_beside
from packer.store.tokens import REJECTED
from packer.urls import is_url, shown
from packer.visible import visible
from packer.warning_table import CODE, WARNINGS, not_checked_sentences

MOST_STEPS = 60  # in a chart, so that a bar is still some pixels wide on a phone
USUAL_SAMPLES = 200  # there are more only if the warnings and the sources need them
SHORTENED_EXAMPLES = 2
THUMBNAILS = 3  # for each sample, of about 2 kB
# The samples share the first evenly, but none takes more than the second.
VIEWER_BYTES = 3_400_000
SAMPLE_BYTES = 60_000
# What the page spends on a sample's heading and its source's row, and on the tags of a stretch and of a newline.
HEADING_BYTES = 1200
STRETCH_BYTES = 50
NEWLINE_BYTES = 24
SIDES = {"dpo": ("rejected", "chosen"), "kto": ("labelled false", "labelled true")}
FLAG = re.compile(r"(?<!\S)--[a-z-]{1,24}")


@takes(Report)
def report(options: Report) -> Json:
    """Do what `packer report` does, and return what its `--json` prints."""
    return on_disk(options.dir, lambda root: _report(root, options))


def _report(root: Path, options: Report) -> Json:
    path, survey = options.out, Survey(root, options)
    folder = shown(options.dir).rstrip("/") if is_url(options.dir) else str(root.absolute())  # true from any folder
    if survey.shards_error:
        raise survey.shards_error
    figures = survey.figures()
    viewer = _Viewer(survey, figures)
    words = answers.Answers(figures, folder)
    page = _template().render(
        folder=shown(options.dir),
        rejected_file=f"{folder}/{survey.tokens.root.relative_to(root) / REJECTED}",
        stats=figures,
        answers=words,
        not_checked=not_checked_sentences(figures["not_checked"]),
        not_found=[name for name in WARNINGS if name not in figures["findings"] | figures["not_checked"]],
        length_chart=_length_chart(figures["truncation"]["full_lengths"]["histogram"], words.max_length),
        load_charts=_load_charts(survey.loads, survey.balance["first_step"]) if survey.balance else [],
        viewer=viewer,
    )
    with staging_beside(path) as (place, stage):
        require_sealed_or_free(place)
        size = (stage.new / place.name).write_bytes(f"{page}\n<!-- {BLANK_SEAL} -->\n".encode())
        seal(stage.new / place.name)
        stage.publish()
    return {"out": str(path), "bytes": size, "samples_shown": len(viewer.numbers)}


class _Bar(NamedTuple):
    lower: float  # the plain part, in percent of the chart's height
    upper: float  # the striped part
    note: str = ""  # a word above it


class _Chart(NamedTuple):
    bars: list[_Bar]
    top: int
    left: str
    right: str
    limit_at: float | None = None  # where --max-length stands, in percent of the chart's width


def _length_chart(histogram: list[Json], max_length: int | None) -> _Chart:
    """Whole records below, and those that were cut or too long above."""
    top = max(entry["records"] for entry in histogram)
    bars = [_Bar(100 * (entry["records"] - entry["cut"]) / top, 100 * entry["cut"] / top) for entry in histogram]
    end = len(histogram) * histogram[0]["to"]
    right = f"{end:,} or more" if histogram[-1]["to"] > end else f"{end:,}"
    return _Chart(bars, top, "0 tokens", right, 100 * max_length / end if max_length and max_length <= end else None)


def _load_charts(both: list[np.ndarray], first_step: int) -> list[_Chart]:
    """The plan's and the baseline's, on one scale. The mean rank's work is below, and its waiting above."""
    top = int(max(loads.max() for loads in both))
    charts = []
    for loads in both:
        steps, worst = len(loads), worst_step(loads)
        shown = np.linspace(0, steps - 1, min(steps, MOST_STEPS)).round().astype(int)
        shown[np.abs(shown - worst).argmin()] = worst
        bars = []
        for step in shown:
            mean, heaviest = loads[step].mean(), loads[step].max()
            note = f"worst: step {first_step + step}" if step == worst and heaviest > mean else ""
            bars.append(_Bar(100 * mean / top, 100 * (heaviest - mean) / top, note))
        charts.append(_Chart(bars, top, f"step {first_step + shown[0]}", f"step {first_step + shown[-1]}"))
    return charts


class _Viewer:
    """The samples on the page: which ones, and how much of each."""

    def __init__(self, survey: Survey, figures: Json) -> None:
        self._survey, self._tokens, self._figures = survey, survey.tokens, figures
        vocabulary, added = survey.tokens.vocabulary, {token.encode() for token in survey.tokens.vocabulary.facts.added}
        self._special_ids = [number for number, piece in enumerate(vocabulary.pieces) if piece in added]
        self._names = list(figures["sources"])
        positions, firsts = np.unique(survey.samples.sources, return_index=True)
        self.first_of_source = {self._names[at]: first for at, first in zip(positions, firsts.tolist(), strict=True)}
        self.numbers = self._choose()
        self._images = ImageStore.of(self._tokens.path, self._tokens.image_files)

    def _thumbnails(self, spelled: Spelled) -> dict[str, str]:
        if not spelled.images:
            return {}
        from packer.images.files import thumbnail

        return {it["key"]: thumbnail(self._images[it["key"]]) for it in list(spelled.images.values())[:THUMBNAILS]}

    def _choose(self) -> list[int]:
        """Examples of each warning, ending and source, and then samples from all over."""
        samples, figures, firsts = self._survey.samples, self._figures, self.first_of_source
        with_warnings = [number for found in figures["findings"].values() for number in found["examples"]]
        needed = [
            0,
            *with_warnings,
            *(repeated for number in with_warnings for repeated in self._repeats(number)),
            *(ending["example"] for ending in figures["endings"]),
            *(firsts[name] for name in answers.shown_sources(figures) if name in firsts),
            *np.flatnonzero(samples.turns_cut)[:SHORTENED_EXAMPLES].tolist(),
        ]
        needed = with_partners(needed, self._tokens.task)
        originals = np.flatnonzero(~samples.is_repeat)  # a recipe's repeats would show nothing new
        spaced = originals[np.linspace(0, len(originals) - 1, USUAL_SAMPLES).astype(int)]
        anywhere = np.random.default_rng(0).permutation(spaced).tolist()  # so that a full page has some of each part
        return sorted(with_partners([*needed, *anywhere], self._tokens.task)[: max(len(needed), USUAL_SAMPLES)])

    def _repeats(self, number: int) -> list[int]:
        """The earlier sample of which this one is a duplicate or a near duplicate, if there is one."""
        return [int(earlier[number]) for earlier in self._survey.audit.earlier.values() if earlier[number] >= 0][:1]

    def samples(self) -> Iterator[Json]:
        measured = self._survey.samples
        most_bytes = min(VIEWER_BYTES // len(self.numbers) - HEADING_BYTES, SAMPLE_BYTES)
        for number in self.numbers:
            spelled, last = Spelled(self._tokens.sample(number), self._tokens.vocabulary), measured.last_trained[number]
            is_special = np.isin(spelled.ids, self._special_ids)
            yield {
                "number": number,
                "place": self._tokens.record_of(number),
                "source": self._names[measured.sources[number]] if self._figures["part"] else "",
                "side": SIDES.get(self._tokens.task, ("", ""))[int(measured.is_preferred[number])],
                "length": len(spelled.ids),
                "trained_tokens": int(measured.trained[number]),
                "full_length": int(measured.full_lengths[number]),
                "turns_cut": int(measured.turns_cut[number]),
                "warnings": [name for name, has in self._survey.audit.has.items() if has[number]],
                "repeats": self._repeats(number),
                "last_trained": spelled.pieces[last].decode(errors="replace"),
                "ends_on_special": is_special[last],
                "space_after": spelled.trained[last + 1 :].any(),
                "masked_after": int((~spelled.trained[last:]).sum()),
                "stretches": _stretches(spelled, is_special, most_bytes),
                "thumbnails": self._thumbnails(spelled),
            }


def _stretches(spelled: Spelled, is_special: np.ndarray, most_bytes: int) -> list[Json]:
    """A special token is a stretch of its own. A sample that does not fit loses its middle."""
    frames = np.where(is_special, is_special.cumsum(), 0)
    sizes = np.array(list(map(_page_bytes, spelled.pieces))) * (spelled.roles != Role.image)
    sizes += STRETCH_BYTES * spelled.starts(frames)
    is_gap = (sizes.cumsum() > most_bytes // 2) & (sizes[::-1].cumsum()[::-1] > most_bytes // 2)
    is_gap &= sizes.sum() > most_bytes
    stretches = [it | {"special": is_special[it["start"]]} for it in spelled.stretches(frames, is_gap)]
    before = [stretch for stretch in stretches if stretch["end"] <= is_gap.argmax()]
    after = [stretch for stretch in stretches[len(before) :] if not is_gap[stretch["start"]]]
    return [*before, {"gap": int(is_gap.sum())}, *after] if is_gap.any() else stretches


@lru_cache(50_000)
def _page_bytes(piece: bytes) -> int:
    """About what a token takes on the page."""
    return len(escape(visible(piece.decode(errors="replace"))).encode()) + NEWLINE_BYTES * piece.count(b"\n")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("packer.audit", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters |= {"prose": _prose, "code": _code, "path": _path, "with_newlines": _with_newlines}
    environment.filters |= {"percent": answers.percent, "plural": plural}
    return environment.get_template("page.html", globals={"record_at": record_at})


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return visible(value)
    return f"{value:,}" if isinstance(value, int) else value


def _prose(text: str) -> Markup:
    """What stands in backticks becomes code."""
    parts = CODE.split(visible(text))
    return Markup().join(_code(part) if index % 2 else _path(part) for index, part in enumerate(parts))


def _code(text: str) -> Markup:
    """A browser would break a line at the hyphens of a flag."""
    flags_whole = FLAG.sub(r"<span class=flag>\g<0></span>", str(_path(text)))
    return Markup(f"<code>{flags_whole}</code>")


def _path(text: str) -> Markup:
    """A browser knows no place to break a path, and so would break it in mid-word."""
    return escape(visible(text)).replace("/", Markup("/<wbr>"))


def _with_newlines(text: str) -> Markup:
    """The style sheet draws a sign before each, which is then neither searched nor copied."""
    return escape(visible(text)).replace("\n", Markup("<span class=nl>\n</span>"))
