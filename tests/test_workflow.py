"""The shell steps of the workflow in examples/pull_request.yml, run on a git repository as GitHub would run them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.audit.diff.support import template
from tests.mix.support import chats, write_recipe
from tests.promises.record import RELEASED
from tests.support import ROOT, assistant, chat, user, write_jsonl

WORKFLOW = yaml.safe_load((ROOT / "examples/pull_request.yml").read_text())
STEPS = [step for step in WORKFLOW["jobs"]["diff"]["steps"] if "run" in step]
# It keeps the comments of pull request 7 in a file. Like gh, it gives --jq to jq, and reads a field from an @file.
GH = """
import argparse, json, os, pathlib, subprocess

parser = argparse.ArgumentParser()
for name in ("command", "path", "--method", "--field", "--jq"):
    parser.add_argument(name)
parser.add_argument("--paginate", action="store_true")
asked, store = parser.parse_args(), pathlib.Path(os.environ["COMMENTS"])
comments, path = json.loads(store.read_text()), asked.path.removeprefix("repos/team/data/issues/")
body = asked.field and pathlib.Path(asked.field.removeprefix("body=@")).read_text()
if (asked.method, path) == (None, "7/comments"):
    subprocess.run(["jq", "-r", asked.jq, store], check=True)
elif (asked.method, path) == ("POST", "7/comments"):
    comments.append({"id": len(comments) + 1, "user": {"type": "Bot"}, "body": body})
else:
    (comment,) = [it for it in comments if (asked.method, path) == ("PATCH", f"comments/{it['id']}")]
    comment["body"] = body
store.write_text(json.dumps(comments))
"""
OF_A_PERSON = {"id": 1, "user": {"type": "User"}, "body": "<!-- packer diff --> What is this?"}


class Repository:
    def __init__(self, folder):
        self.folder, self.origin, self.runs = folder, folder / "origin", 0
        (folder / "bin").mkdir()
        (folder / "bin/gh").write_text(f"#!{sys.executable}{GH}")
        (folder / "bin/gh").chmod(0o755)
        (folder / "comments.json").write_text(json.dumps([OF_A_PERSON]))
        shutil.copytree(RELEASED / "tiny", self.origin / "tiny")
        self.git("init", "-b", "main")
        self.commit()

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *map(str, arguments)], cwd=self.origin, check=True, capture_output=True)

    def commit(self, **changes):
        if changes:
            (self.origin / "chat.jinja").write_text(template(**changes).replace("im_", ""))
            keys = {"tokenizer": "./tiny", "chat_template": "chat.jinja", "check": {"fail_on": ["unclosed"]}}
            write_recipe(self.origin, {"chat": chats(6)}, **keys)
        self.git("add", ".")
        self.git("commit", "-m", "A change")

    def run_workflow(self):
        """On the branch `change`, merged into `main`. Returns the name of the step that failed, if one did."""
        self.runs += 1
        self.git("checkout", "-B", "merged", "main")
        self.git("merge", "--no-ff", "--no-edit", "change")
        temp, checkout = self.folder / f"temp-{self.runs}", self.folder / f"checkout-{self.runs}"
        self.git("clone", "--depth", 2, self.origin.as_uri(), checkout)
        self.git("checkout", "change")
        temp.mkdir()
        env = os.environ | {
            "PATH": os.pathsep.join([str(self.folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "RUNNER_TEMP": str(temp),
            "GITHUB_STEP_SUMMARY": str(temp / "summary.md"),
            "GITHUB_REPOSITORY": "team/data",
            "NUMBER": "7",
            "COMMENTS": str(self.folder / "comments.json"),
        }
        for step in STEPS[1:]:  # the first installs packer
            if subprocess.run(["bash", "-e", "-c", step["run"]], cwd=checkout, env=env).returncode:
                return step["name"]
        assert (temp / "summary.md").read_text() == self.comment()
        return None

    def comment(self):
        of_a_person, ours = json.loads((self.folder / "comments.json").read_text())
        assert of_a_person == OF_A_PERSON
        return ours["body"]


@pytest.fixture
def repository(tmp_path):
    if not (shutil.which("git") and shutil.which("jq")):
        pytest.skip("needs git and jq")
    return Repository(tmp_path)


def test_packer_is_installed_from_a_url_and_never_by_name():
    assert STEPS[0]["run"] == 'pip install "git+$PACKER_URL"'


@pytest.mark.exhaustive
def test_one_comment_follows_the_pull_request_and_only_the_gate_fails_the_job(repository):
    repository.commit(prompt="assistant\n")
    repository.git("checkout", "-b", "change")
    repository.commit(prompt="assistant")
    assert repository.run_workflow() is None
    assert "the samples differ (6 mask changed)" in repository.comment()
    assert 'template  "hash' in repository.comment() and str(repository.folder) not in repository.comment()

    write_jsonl(repository.origin / "chat.jsonl", [chat(user("Code?"), assistant("```c\nint"))])
    repository.commit()
    assert repository.run_workflow() == STEPS[-1]["name"]
    assert "1 added, 6 removed" in repository.comment()

    (repository.origin / "chat.jsonl").write_text("{\n")
    repository.commit()
    assert repository.run_workflow() == "Build the base and the head"


def test_the_pull_request_that_adds_the_recipe_passes(repository):
    repository.git("checkout", "-b", "change")
    repository.commit(prompt="assistant\n")
    assert repository.run_workflow() is None
    assert "nothing to compare" in repository.comment()
