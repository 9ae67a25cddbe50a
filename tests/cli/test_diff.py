"""`packer diff` in a terminal and in a pull request's comment."""

import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import packer
from packer.cli import diff as diff_cli
from packer.cli.output import appending_markdown
from tests.audit.diff.support import made, template
from tests.mix.support import chats
from tests.support import COMMAND, assistant, chat, cli, cli_json, user, write_jsonl

ODD = "```\n# Title <img src=x> [link](http://example.com) @team | `x` \\| \x1b[31m\n````"


def html_of(text):
    return MarkdownIt("commonmark").enable("table").render(text)


def comment_for(folder):
    cli("diff", "old", "new", "--markdown", "comment.md", status=1, cwd=folder)
    return (folder / "comment.md").read_text()


def test_the_status_tells_alike_from_different_and_both_from_an_error(tmp_path):
    old, new = made(tmp_path, "old", chats(2)), made(tmp_path, "new", chats(3))
    assert "the samples are alike (2 compared)" in cli("diff", old, old).stdout
    assert cli_json("diff", old, new, status=1) == packer.diff(old, new)
    assert "holds no tokens/" in cli_json("diff", old, tmp_path / "missing", status=2)["error"]
    assert "Check the path" in cli("diff", old, new, "--markdown", tmp_path / "no/such.md", status=2).stderr
    with Path("/dev/full").open("w") as full:
        assert subprocess.run([*COMMAND, "diff", old, new], stdout=full, stderr=subprocess.DEVNULL).returncode == 2


def test_the_data_is_shown_as_text_and_never_as_markup(tmp_path):
    made(tmp_path, "old", chats(1))
    data = write_jsonl(tmp_path / "<b>@a|`b`.jsonl", [*chats(1), chat(user("Q"), assistant(ODD))])
    packer.tokenize(data, out=tmp_path / "new", system=ODD)
    assert "\x1b" not in cli("diff", "old", "new", status=1, cwd=tmp_path).stdout
    html = html_of(comment_for(tmp_path))
    assert "&lt;img src=x&gt;" in html and "&lt;b&gt;@a|`b`.jsonl" in html
    outside_code = re.sub(r"<code.*?</code>", "", html, flags=re.DOTALL)
    assert not re.search("@|example.com|Title|<img|<b>|\x1b", outside_code)


def test_no_line_closes_the_block_of_code(tmp_path):
    with appending_markdown(tmp_path / "comment.md", "packer diff"):
        print("```\n@a\n   `````\n@b")
    assert re.fullmatch(
        r"<h3>packer diff</h3>\n<pre><code[^<]*</code></pre>\n", html_of((tmp_path / "comment.md").read_text())
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("letter", ["x", "😀", "`", "\x1b"])
def test_a_comment_fits_however_much_differs(letter, tmp_path):
    result = packer.diff(made(tmp_path, "old", chats(1)), made(tmp_path, "new", chats(1), system=letter * 300))
    long = letter * 5000
    result["differences"] = [{"name": long, "old": long, "new": [long]}] * 500
    result["template_diff"] = [long] * 500
    result["sources"] = {f"{number}{long}": dict.fromkeys(diff_cli.KINDS, 1) for number in range(500)}
    result["examples"] *= 500
    with appending_markdown(tmp_path / "comment.md", "packer diff"):
        diff_cli.print_diff(result)
    comment = (tmp_path / "comment.md").read_text()
    assert len(comment) < 32_000 and "did not fit" in comment and comment.count("475 more rows") == 3


def test_a_gate_fails_only_on_its_kinds_of_change(tmp_path):
    old, more = made(tmp_path, "old", chats(2)), made(tmp_path, "more", chats(3))
    remasked = made(tmp_path, "remasked", chats(2), train_on="all", system="New.")
    gate = ["--fail-on", "mask_changed", "--fail-on", "removed"]
    assert "passes the gate on mask_changed, removed" in cli("diff", old, more, *gate).stdout
    assert "fails the gate" in cli("diff", more, old, *gate, status=1).stdout
    assert not packer.diff(old, remasked, fail_on=["mask_changed"])["ok"]
    assert "mask_changed" in cli("diff", old, more, "--fail-on", "masks", status=2).stderr


def test_no_changed_line_of_a_template_is_blank(tmp_path):
    old, *others = (made(tmp_path, f"{count}", chats(1), template() + "\n" * count) for count in range(3))
    assert [packer.diff(old, new)["template_diff"] for new in others] == [[], ["+ ↵"]]
