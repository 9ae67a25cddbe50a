"""The report in headless browsers: can a person answer each question from the page alone?"""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import packer
from packer.audit.answers import IDLE
from packer.warning_table import WARNINGS
from tests.audit.test_stats import run_as_printed
from tests.extras.browsers import FIREFOX, firefox, launch
from tests.mix.support import built, chats
from tests.promises.record import RELEASED
from tests.support import SAMPLES, assistant, chat, read_samples, rollout, text_of, tokenized, user, write_jsonl

HOSTILE = "</pre></script><img src=x onerror='document.title=1'> &amp; \x1b[31m"
PHONE = {"width": 360, "height": 740}
DESK = {"width": 1280, "height": 720}
MOST_LINES_OF_A_WORD = """element => {
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), lines = [];
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/folder_number_\\d/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      lines.push(new Set([...range.getClientRects()].map(box => box.top)).size);
    }
  }
  return Math.max(...lines);
}"""
ENTER = "\ue007"  # as WebDriver spells it


def counting(start, end):
    return " ".join(f"item {number}" for number in range(start, end))


LONG = chat(user(f"First {counting(0, 3000)}"), assistant(f"{counting(0, 3000)}\n```c\n{counting(0, 6000)}\nLast."))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The training part of a build with some of everything wrong, under a name that needs quotes."""
    folder = tmp_path_factory.mktemp("report") / "my  team's data"
    flawed = [LONG, chat(user("Hi"), assistant("", weight=1)), *[chat(user(f"Anyone {n}?")) for n in range(12)]]
    sources = {"chat": chats(400), "a_rare_source_with_a_long_name": chats(1, 1), "flawed": flawed}
    balance = {"dp": 2, "batch_size": 2, "drop_last": True}
    built(folder, sources, max_length=10**5, balance=balance, check={"max_idle": 500, "max_spread": 10**5})
    return folder / "out" / "train"


@pytest.fixture(scope="module")
def page_and_problems():
    with sync_playwright() as playwright:
        page, problems = launch(playwright).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message))
        page.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request.url))
        yield page, problems


@pytest.fixture
def show(page_and_problems, tmp_path):
    (page, problems), path = page_and_problems, tmp_path / "report.html"

    def show(out, viewport=DESK, color_scheme="light"):
        packer.report(out, out=path)
        page.goto("about:blank")  # or the next page would be a reload, which keeps the scroll and the search
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=color_scheme)
        page.goto(path.as_uri())
        return page

    problems.clear()
    yield show
    assert problems == []


def rows_of(page, table):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(f"{table} tr").all()]


def tab_to(page, selector):
    target = page.locator(selector).first
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("node => node === document.activeElement"):
            return
    pytest.fail(f"the Tab key does not reach {selector}")


def luminance(colour):
    red, green, blue = ((int(part) / 255) ** 2.2 for part in re.findall(r"\d+", colour)[:3])
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_is_max_length_right(show, tmp_path):
    whole = packer.tokenize(SAMPLES / "moss.jsonl", out=tmp_path / "out", max_length=10**6)
    lengths = [len(sample["input_ids"]) for sample in read_samples(tmp_path / "out")]
    cut = packer.tokenize(SAMPLES / "moss.jsonl", out=tmp_path / "out", max_length=512)
    page = show(tmp_path / "out")
    lost = f"--max-length 512 loses {1 - cut['tokens'] / whole['tokens']:.1%} of the tokens"
    expect(page.locator("#verdict")).to_contain_text(lost)
    expect(page.locator("#length")).to_contain_text(f"the longest has {max(lengths):,}")
    shares = dict(rows_of(page, "#length table"))
    for limit, name in ((512, "512 (now)"), (1024, "1024")):
        assert shares[name] == f"{sum(length <= limit for length in lengths) / len(lengths):.1%}"
    whole_bar, cut_bar = page.locator("#length .bars .lower").last, page.locator("#length .bars .upper").first
    line = page.locator("#length .limit").bounding_box()["x"]
    assert whole_bar.bounding_box()["x"] < line - 2 < cut_bar.bounding_box()["x"]


def test_what_is_in_my_mixture(show, mixture):
    page = show(mixture)
    headings, *rows = rows_of(page, "#sources")
    table = {row[0]: dict(zip(headings, row, strict=True)) for row in rows}
    assert [table["flawed"][key] for key in ("Records read", "Dropped", "Kept")] == ["14", "12", "2"]
    assert [table["all"][key] for key in ("Records read", "Samples", "In no shard")] == ["415", "403", "3"]
    expect(page.locator("#verdict")).to_contain_text("balance left out 3 samples for drop_last: true under balance")
    for source in table.keys() - {"all"}:
        page.locator("#sources").get_by_role("link", name=source).click()
        expect(page.locator("summary:focus")).to_contain_text(f"{source}.jsonl:")


def test_of_many_sources_the_largest_have_a_row_and_a_sample(show, tmp_path):
    for number in range(40):
        write_jsonl(tmp_path / f"{number}.jsonl", [chat(user(f"Q{n}"), assistant(counting(0, 9))) for n in range(9)])
    packer.tokenize(tmp_path / "*.jsonl", out=tmp_path / "packed", workers=1)
    page = show(tmp_path / "packed", viewport=PHONE)
    links = page.eval_on_selector_all(
        "#sources a", "all => all.map(it => [it.textContent, document.querySelector(it.hash).textContent])"
    )
    assert len(links) == 30 and all(f"{source}:1" in sample for source, sample in links)
    assert rows_of(page, "#sources")[-2][0] == "10 other sources"
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_what_is_wrong_and_what_do_i_do(show, mixture):
    page = show(mixture)
    expect(page.locator("#verdict h2")).to_have_text("Fix before you train: 2 samples (0.5%) have a serious warning.")
    expect(page.locator("#verdict")).to_be_in_viewport(ratio=1)
    for name in ("unclosed", "empty_answer"):
        card = page.locator(f"#warning-{name}")
        expect(card).to_contain_text(WARNINGS[name].meaning)
        expect(card).to_contain_text(WARNINGS[name].fix.replace("`", ""))
        card.get_by_role("link").click()
        tag = page.locator("details:target[open] summary .tag", has_text=name)
        expect(tag).to_be_in_viewport()
    rejected = page.locator("#rejected li").all_inner_texts()
    assert [text.split(": ")[0] for text in rejected] == [*(f"flawed.jsonl:{n}" for n in range(3, 13)), "and 2 more"]


def test_what_was_not_checked_says_so(show, tmp_path):
    tokenized(tmp_path, [rollout(9), rollout(10)])
    for folder, name in ((tmp_path / "packed", "no_stop_token"), (RELEASED / "tools", "no_thought")):
        page = show(folder)
        assert name in page.locator(".not-checked").first.inner_text() and name not in page.inner_text("#not-found")
        expect(page.locator("#verdict")).to_contain_text("could not look for")


def test_is_it_balanced(show, tmp_path):
    tokenized(tmp_path, [*map(rollout, [20] * 1999), rollout(500)])
    for seed in range(3):
        packer.balance(tmp_path / "packed", dp=2, batch_size=1, seed=seed)
        page, worst = show(tmp_path / "packed"), packer.stats(tmp_path / "packed")["balance"]["worst_step"]
        expect(page.locator("#balance")).to_contain_text(
            f"The worst step is step {worst['step']}, which is 92.31% idle"
        )
        expect(page.locator("#balance")).to_contain_text(IDLE)
        chart = page.locator("#balance .bars").first
        assert chart.locator("> div").count() < 1000
        expect(chart.locator(".noted")).to_have_text(f"worst: step {worst['step']}")
        assert chart.locator(".noted").evaluate("node => getComputedStyle(node).outlineStyle") == "none"
        assert chart.locator(".noted").evaluate("node => getComputedStyle(node, '::before').content") == '"▼"'
        waiting = chart.locator(".upper").bounding_box()["height"]
        assert waiting == pytest.approx(chart.bounding_box()["height"] * 240 / 500, abs=2)


def test_a_packed_plan_is_shown_beside_rows_that_keep_the_cap(show, packed):
    result = packer.balance(packed, dp=4, max_tokens=2048)
    page = show(packed)
    assert [text.split(";")[0] for text in page.locator("#balance figcaption").all_inner_texts()] == [
        f"packer: {result['idle_percent']['tokens']:.2f}% idle",
        f"Shuffle, then fill rows: {result['shuffled_idle_percent']['tokens']:.2f}% idle",
    ]
    assert int(page.locator("#balance .axis.y span").first.inner_text().replace(",", "")) <= 2048


def test_is_the_end_of_this_sample_trained(show, mixture):
    page, whole = show(mixture), text_of(read_samples(mixture)[401])
    sample = page.locator("#sample-401")
    sample.locator("summary").click()
    expect(sample.locator(".ending")).to_have_text(
        "The last trained token is the special token <|im_end|>. The sample ends in 1 masked token."
    )
    assert sample.locator(".trained.special").all_inner_texts() == ["<|im_end|>"]
    newline = sample.locator(".trained .nl").last
    assert newline.evaluate("node => getComputedStyle(node, '::before').content") == '"↵"'
    start, end = re.split(r"[\d,]+ tokens not shown", sample.locator("pre").text_content())
    assert whole.startswith(start) and whole.endswith(end) and min(len(start), len(end)) > 1000


def test_a_sample_that_fits_is_shown_whole(show, packed):
    page, samples = show(packed), read_samples(packed)
    shown = page.eval_on_selector_all(
        "#samples details",
        "all => all.map(it => [it.id, [...it.querySelectorAll('pre > *')].map(s => s.textContent).join('')])",
    )
    assert len(shown) == 200
    for name, text in shown:
        assert text == text_of(samples[int(name.removeprefix("sample-"))])


def test_both_sides_of_a_pair_are_shown(show, tmp_path):
    tokenized(tmp_path, [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(150)], task="dpo")
    names = show(tmp_path / "packed").locator("#samples summary").all_inner_texts()
    sides = [re.match(r"sample (\d+), (\w+)", name).groups() for name in names]
    assert [side for _, side in sides] == ["chosen", "rejected"] * 100
    assert all(int(second) == int(first) + 1 for (first, _), (second, _) in list(pairwise(sides))[::2])


def test_search_narrows_the_viewer_and_highlights_its_matches(show, packed):
    page = show(packed)
    page.fill("#search", "阳台菜园")
    shown = page.locator("#samples details:visible")
    assert 5 < shown.count() < 200 and all("阳台菜园" in text for text in shown.all_text_contents())
    assert page.inner_text("#matches") == f"{shown.count()} of 200 match"
    shown.last.locator("summary").click()
    expect(shown.last.locator("mark").first).to_have_text("阳台菜园")
    page.fill("#search", "")
    expect(page.locator("mark:visible")).to_have_count(0)


def test_a_match_may_run_over_several_spans(show, tmp_path):
    tokenized(tmp_path, [chat(user("İ?"), assistant("A (b)"))])
    page = show(tmp_path / "packed")
    page.fill("#search", "a (B)<|im_")
    assert page.locator("mark").all_inner_texts() == ["A (b)", "<|im_"]
    page.fill("#search", "i?<|")
    assert page.inner_text("#matches") == "0 of 1 match"


def test_nothing_needs_a_mouse(show, mixture):
    page = show(mixture)
    assert page.locator("[title], body title").count() == 0  # those show only under a pointer
    tab_to(page, "#warning-empty_answer a")
    page.keyboard.press("Enter")
    expect(page.locator("#sample-402 pre")).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.locator("#sample-402 pre")).to_be_hidden()

    page = show(mixture)
    tab_to(page, "#rejected summary")
    tab_to(page, "#search")
    page.keyboard.type("a_rare")
    tab_to(page, "#show-roles")
    page.keyboard.press("Space")
    tab_to(page, "#sample-400 summary")
    label = page.locator("#sample-400 .trained").first
    assert label.evaluate("node => getComputedStyle(node, '::before').content") == '"reply"'


def test_the_printed_commands_work_from_any_folder(show, mixture, tmp_path, monkeypatch):
    monkeypatch.chdir(mixture.parent)
    page = show("train")
    page.locator("#sample-401 summary").click()
    commands = [text for text in page.locator("code:visible").all_inner_texts() if text.startswith("packer ")]
    assert len(commands) == 5
    for command in commands:
        assert "=== sample " in run_as_printed(command, tmp_path)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_reads_on_a_phone_in_light_and_dark_and_without_colour(scheme, show, mixture):
    page = show(mixture, color_scheme=scheme, viewport=PHONE)
    page.locator("#warning-unclosed a").click()

    def style(selector, name):
        return page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")

    assert (luminance(style("body", "backgroundColor")) > 0.5) == (scheme == "light")
    own_ground = [(selector, selector) for selector in ("body", "pre .trained", ".tag")]
    for text, ground in [*own_ground, ("pre .masked", "pre"), ("#verdict a", "#verdict")]:
        darker, lighter = sorted([luminance(style(text, "color")), luminance(style(ground, "backgroundColor"))])
        assert (lighter + 0.05) / (darker + 0.05) > 4.5, text
    assert [style(f"pre .{kind}", "textDecorationLine") for kind in ("trained", "masked")] == ["underline", "none"]

    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    cells = page.eval_on_selector_all("td", "all => all.map(it => [it.scrollWidth - it.clientWidth, it.clientHeight])")
    assert [cell for cell in cells if cell[0] > 0 or cell[1] > 40] == []  # each on one line
    label = page.locator("#sources td").first.evaluate("node => getComputedStyle(node, '::before').content")
    assert label == '"records read"'


def test_users_text_stays_text(show, tmp_path):
    data = write_jsonl(tmp_path / "<img src=y>.jsonl", [chat(user("Q"), assistant(HOSTILE)), chat({"role": HOSTILE})])
    packer.tokenize(data, out=tmp_path / "<i>", skip_invalid=True)
    page = show(tmp_path / "<i>")
    assert page.locator("pre .trained").all_inner_texts() == [HOSTILE.replace("\x1b", r"\x1b"), "<|im_end|>"]
    assert "unknown_role" in page.inner_text("#rejected") and "<img src=y>.jsonl:2" in page.inner_text("#rejected")
    page.fill("#search", "<img")
    assert page.locator("img, i").count() == 0 and "no shards yet" in page.inner_text("#balance")


def test_the_page_stays_small_for_long_samples_on_many_ranks(show, tmp_path):
    long = [chat(user("Q"), assistant(f"{n}" + "'<&>\"\n" * 2000)) for n in range(200)]
    tokenized(tmp_path, long, max_length=10**5)
    packer.balance(tmp_path / "packed", dp=100, batch_size=1)
    assert show(tmp_path / "packed").locator("details:has(.gap)").count() > 150
    assert (tmp_path / "report.html").stat().st_size < 5_000_000


@pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")
def test_it_works_in_firefox(mixture, tmp_path):
    packer.report(mixture, out=tmp_path / "report.html")
    with firefox(tmp_path / "profile") as page:
        page.send("SetWindowRect", width=500, height=800)  # the narrowest window that it opens
        page.send("Navigate", url=(tmp_path / "report.html").as_uri())
        assert page.evaluate("document.querySelector('#verdict h2').innerText").startswith("Fix before you train")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth && innerWidth <= 500")
        assert page.evaluate("document.querySelector('#balance .noted .upper').offsetHeight") > 50

        page.type("#search", "last.<|im")
        assert page.evaluate("[...document.querySelectorAll('mark')].map(it => it.textContent)") == ["Last.", "<|im"]
        assert page.evaluate("document.querySelector('#matches').textContent") == "1 of 200 match"
        page.type("#warning-empty_answer a", ENTER)
        top = page.evaluate("document.querySelector('details:target[open] pre').getBoundingClientRect().top")
        assert 0 < top < page.evaluate("innerHeight")


def test_the_search_leaves_no_ranges_for_the_browser_to_update(show, packed):
    """With one for each match, the first letter took seconds."""
    page = show(packed)
    page.evaluate("() => { window.Range = document.createRange = null }")
    page.type("#search", "e")
    assert page.locator("mark").count() > 500 and set(page.locator("mark").all_text_contents()) <= {"e", "E"}


def test_a_record_of_an_array_is_no_line_and_its_path_breaks_at_slashes(show, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(*(f"folder_number_{number}" for number in range(9)), "chat.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps([*chats(1), chat(user("Anyone?"))], indent=1))
    packer.tokenize(path, out="packed")
    for viewport in (PHONE, DESK):
        page = show("packed", viewport=viewport)
        for selector in ("#sample-0 summary", "#rejected li", "#sources tr + tr th"):
            assert str(path) in page.inner_text(selector)
            assert page.eval_on_selector(selector, MOST_LINES_OF_A_WORD) == 1
    assert "chat.json, record 1 " in page.inner_text("#sample-0 summary")
    assert "chat.json, record 2: " in page.inner_text("#rejected li")


def test_a_reply_inside_a_thought_is_named_as_the_cause(show, tmp_path):
    tokenized(tmp_path, [chat(user("Q"), assistant("<think>The whole reply.</think>", weight=1))])
    expect(show(tmp_path / "packed").locator("#warning-empty_answer")).to_contain_text("wholly inside a thought")


def test_a_link_or_a_changed_address_opens_a_sample_at_its_heading(show, mixture):
    page = show(mixture)

    def require_at_top(number):
        expect(page.locator(f"#sample-{number} pre")).to_be_in_viewport()
        assert 0 <= page.locator(f"#sample-{number} summary").bounding_box()["y"] < 20

    for _ in range(2):  # the second click changes no address
        page.click("#warning-empty_answer a")
        require_at_top(402)
        page.click("#sample-402 summary")
    page.fill("#search", "hides them all")
    page.evaluate("location.hash = '#sample-400'")
    require_at_top(400)


def test_the_navigation_leads_to_the_samples_and_the_dropped_records(show, mixture):
    page = show(mixture)
    for name, target in (("Samples", "#search"), ("Dropped records", "#rejected")):
        page.locator("nav").get_by_role("link", name=name, exact=True).click()
        expect(page.locator(target)).to_be_in_viewport()


def test_the_baseline_says_what_it_leaves_out(show, tmp_path):
    tokenized(tmp_path, [rollout(length) for length in (60, 60, 40, 40)])
    for seed in range(9):
        packer.balance(tmp_path / "packed", dp=2, max_tokens=100, seed=seed)
        if left_out := packer.stats(tmp_path / "packed")["balance"]["baseline_left_out_percent"]:
            break
    assert round(left_out) in (20, 30, 40)  # of three rows, the last
    caption = show(tmp_path / "packed").locator("#balance figcaption").last
    expect(caption).to_contain_text(f"leaves out {left_out:.1f}%")


def test_markup_is_explained_and_holds_the_tools(show, tmp_path):
    tools = [{"name": "weather", "description": "Says whether it rains. " * 40, "parameters": {}}]
    tokenized(tmp_path, [chat(user("Q"), assistant("A"), tools=tools)], chat_template="chatml", add_tokens=True)
    page = show(tmp_path / "packed")
    assert int(rows_of(page, "#roles")[1][1]) > 200 and rows_of(page, "#roles")[1][0] == "markup"
    expect(page.locator("#masks")).to_contain_text(re.compile("What is markup.*definitions of the tools"))
