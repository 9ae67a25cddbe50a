"""Models on a mock hub on loopback: why one cannot be had, and when the cache is used."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import SAMPLES, cli

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }} says {{ m.content }}<|im_end|>{% endfor %}"
FILES = {"tokenizer_config.json": "{}", "chat_template.json": json.dumps({"chat_template": TEMPLATE})}
REFUSALS = {"gated": (401, "GatedRepo"), "missing": (401, "RepoNotFound"), "forbidden": (403, "")}


class Hub(BaseHTTPRequestHandler):
    """Answers as the hub does for /team/MODEL/resolve/REVISION/FILE."""

    commit = "a" * 40

    def do_HEAD(self):
        parts = self.path.split("/")
        body = FILES.get(parts[-1], "").encode()
        status, code = REFUSALS.get(parts[2], (200, "") if body else (404, "EntryNotFound"))
        self.send_response(status)
        body = body if status == 200 else b""
        headers = {"X-Error-Code": code, "ETag": f'"{len(body)}"', "Content-Length": len(body)}
        for name, value in (headers | {"X-Repo-Commit": self.commit}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def env(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield inherited | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "127.0.0.1"}
        server.shutdown()


def error_of(model, env, folder, flag="--tokenizer"):
    return cli("tokenize", SAMPLES / "chat.jsonl", flag, model, status=1, env=env, cwd=folder).stderr


@pytest.mark.parametrize("flag", ["--tokenizer", "--chat-template"])
def test_a_gated_model_asks_for_its_licence_and_a_login(flag, env, tmp_path):
    error = error_of("team/gated", env, tmp_path, flag)
    assert f"{flag} team/gated: is gated." in error
    assert f"Accept its licence at {env['HF_ENDPOINT']}/team/gated, then run `hf auth login`" in error


@pytest.mark.parametrize(
    ("model", "words"), [("missing", "neither on this disk nor on the hub"), ("forbidden", "403 Forbidden")]
)
def test_other_refusals_are_not_taken_for_a_gate_or_the_network(model, words, env, tmp_path):
    error = error_of(f"team/{model}", env, tmp_path)
    assert words in error and "licence" not in error and "network" not in error


def test_no_network_is_told_from_a_missing_model(env, tmp_path):
    assert "HF_HUB_OFFLINE is set" in error_of("team/open", env | {"HF_HUB_OFFLINE": "1"}, tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert "Connection refused" in error_of("team/open", env, tmp_path)


def test_a_template_is_taken_from_a_model_on_the_hub(env, tokenizer_named, tmp_path):
    arguments = ["--tokenizer", tokenizer_named("small_chat"), "--chat-template", "team/open"]
    assert "assistant says" in cli("inspect", SAMPLES / "chat.jsonl", *arguments, env=env, cwd=tmp_path).stdout


def test_a_new_commit_is_seen_without_importing_the_client_of_the_hub(env, monkeypatch):
    monkeypatch.setattr(Hub, "commit", "b" * 40)
    program = "import sys; from packer.hub import current_commit as commit\n"
    program += "print(commit('--tokenizer', 'team/open'), 'huggingface_hub' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split() == ["b" * 40, "False"]
