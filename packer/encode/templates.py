"""Where a chat template comes from: packer itself, a file, or a model."""

import json
import re
from pathlib import Path
from typing import Any

from packer.errors import PackerError
from packer.hub import HUB_NAME, current_commit, model_file, model_json

CHOICES = (
    "Give `model`, `chatml`, `moss`, a Jinja file, a JSON file with a `chat_template`, or a model's name or folder."
)
JINJA_SUFFIXES = (".jinja", ".jinja2", ".j2")
FILE_SUFFIXES = (*JINJA_SUFFIXES, ".json", ".txt")
# Such a file may quote a template, and all that stands around the quotation would be trained on.
QUOTING_SUFFIXES = (".md", ".py", ".ipynb", ".yaml", ".yml", ".toml", ".html", ".jsonl")
JINJA_TAG = re.compile(r"\{[{%]")
JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')

Templates = dict[str, str]  # by name; packer renders with "default" and "tool_use"


def builtin_template(name: str, bos: str) -> Templates:
    """`chatml` or `moss`. It opens with the token that the tokenizer puts before a text, if there is one."""
    source = Path(__file__).with_name(f"{name}.jinja").read_text("utf-8")
    return {"default": ("{{- " + json.dumps(bos, ensure_ascii=False) + " }}\n" if bos else "") + source}


def named_templates(name: str) -> Templates:
    """Those of a file, a model's folder or a model on the hub."""
    path = Path(name)
    is_on_hub = "/" in name and HUB_NAME.fullmatch(name) and path.suffix not in FILE_SUFFIXES and not path.exists()
    if is_on_hub:
        current_commit("--chat-template", name)  # it says why a model cannot be had
    templates = _of_model(name) if is_on_hub or path.is_dir() else _of_file(path)
    if not templates:
        raise _refusal(name, "holds no chat template")
    if "default" not in templates:
        raise _refusal(name, f"has no template named default, only {', '.join(templates)}")
    return templates


def processor_templates(model: str) -> Templates:
    """Models that also read images keep their template where AutoTokenizer does not look."""
    return _of_json(model_json(model, "chat_template.json")) or _of_json(model_json(model, "processor_config.json"))


def _of_model(model: str) -> Templates:
    """In the order in which transformers looks."""
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    templates = {name: _text(path) for name, file in files.items() if (path := model_file(model, file))}
    return templates or _of_json(model_json(model, "tokenizer_config.json")) or processor_templates(model)


def _of_file(path: Path) -> Templates:
    text = _text(path)
    if path.suffix.lower() in QUOTING_SUFFIXES:
        raise _refusal(path, f"is a {path.suffix} file, not a chat template")
    if path.suffix.lower() == ".json" or JSON_OPENING.match(text):
        try:
            return _of_json(json.loads(text))
        except ValueError as error:
            if path.suffix not in JINJA_SUFFIXES:
                raise _refusal(path, f"is not one valid JSON document ({error})") from None
    return {"default": text} if JINJA_TAG.search(text) else {}


def _of_json(document: Any) -> Templates:
    """A `chat_template` is one text, or several: a list of `name` and `template`, or texts by name."""
    value = document.get("chat_template") if isinstance(document, dict) else None
    if isinstance(value, list):
        value = {str(entry.get("name")): entry.get("template") for entry in value if isinstance(entry, dict)}
    by_name = value if isinstance(value, dict) else {"default": value}
    return {name: text for name, text in by_name.items() if isinstance(text, str) and JINJA_TAG.search(text)}


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise _refusal(path, f"cannot be read ({error.strerror})") from None
    except UnicodeError:
        raise _refusal(path, "cannot be read (it is not text in UTF-8)") from None


def _refusal(name: str | Path, cause: str) -> PackerError:
    return PackerError(f"--chat-template {name}: {cause}.", CHOICES)
