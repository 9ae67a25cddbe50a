"""The recipe's file, its schema, and `packer init`."""

import inspect
import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import packer
from packer import PackerError
from packer.arguments import Fault, plain
from packer.mix.recipe import Recipe
from packer.mix.schema import SCHEMA_FILE, recipe_schema
from packer.options import RecipeKeys
from tests.mix.support import chats, places, write_recipe
from tests.support import ROOT, SAMPLES, assistant, call, chat, contents, user, write_jsonl

SCHEMA = recipe_schema()
OF_A_SOURCE = SCHEMA["properties"]["sources"]["additionalProperties"]["anyOf"][1]["properties"]
START = "tokenizer: no/such-model\nsources:\n  a: a.jsonl\n"
FAULTS = [
    (START + "max_lenght: 5", 4, "Did you mean `max_length`?"),
    (START + "  b:\n    path: b\n    shar: 1", 6, "Did you mean `share`?"),
    (START + "drop:\n- duplicate\n- repetitions", 6, "Did you mean `repetition`?"),
    (START + "balance:\n  cost: flop", 5, "Did you mean `flops`?"),
    (START + "  b: {path: b, columns: {promt: q}}", 4, "Did you mean `prompt`?"),
    (START + "zzz: 1", 4, "The keys are tokenizer, "),
    (START + "dp: 8", 4, "It belongs under `balance`."),
    (START + "  b: {path: b, chat_template: moss}", 4, "It belongs at the top"),
    (START + "workers: 2", 4, "among the flags of `packer build`"),
    (START + "validation: 5", 4, "`validation` is 5; it must be a number of at least 0 and below 1."),
    (START + "validation: .nan", 4, "it must be a number"),
    (START + "max_length: true", 4, "it must be a whole number"),
    (START + "max_length:", 4, "`max_length` is empty"),
    (START + "system: no", 4, "Put it in quotes."),
    (START + "date: yesterday", 4, "YYYY-MM-DD"),
    (START + "  b:\n    path: b\n    keep: [labels]", 6, "packer writes a column of that name"),
    (START + "  b: {share: 1}", 4, "`sources.b` has no `path`."),
    (START + "  b: {path: b, share: 1}", 3, "`sources.a` has no `share`, but b has."),
    (START + "  b: {path: b, repeat: 0}", 4, "it must be a number above 0"),
    (START + "  a: b.jsonl", 4, "is given twice, first on line 3"),
    (START + "balance: {group_by: id}", 3, "Add `keep: [id]`"),
    (START + "balance: {drop_incomplete: true}", 4, "needs `balance.group_by`"),
    (START + "  b: missing.jsonl", 4, "missing.jsonl: no such file or folder."),
    (START + "decontaminate:\n- a.jsonl\n- missing.jsonl", 6, "missing.jsonl: no such file or folder."),
    (START + "seed: 1: 2", 4, "is not valid YAML"),
    ("sources: {a: a.jsonl}\ntokenizer: ./missing", 2, "is not a folder"),
    ("sources: {a: a.jsonl}", 1, "the recipe has no `tokenizer`."),
    ("tokenizer: x\nsources: {}", 2, "`sources` is empty."),
    ("- a\n- b", 1, "it must be keys with values"),
    ("", 1, "the recipe has no `tokenizer`."),
]


@pytest.mark.parametrize(("text", "line", "message"), FAULTS)
def test_a_fault_gets_its_line_before_any_work(text, line, message, tmp_path, cache):
    write_jsonl(tmp_path / "a.jsonl", chats(1))
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(PackerError, match=re.escape(message)) as error:
        packer.build(tmp_path / "r.yaml", out=tmp_path / "out")
    assert str(error.value).startswith(f"{tmp_path / 'r.yaml'}:{line}: ")
    assert not (tmp_path / "out").exists() and not cache.exists()


@pytest.mark.parametrize("content", [b"\xff\xfe\x00", b"a: &a [*a]", b"a: \x01", b"? [a]\n: b", b"a: !!int x"])
def test_a_file_that_is_no_recipe_is_one_clear_error(content, tmp_path):
    (tmp_path / "r.yaml").write_bytes(content)
    with pytest.raises(PackerError, match=r"r\.yaml"):
        Recipe(tmp_path / "r.yaml")


def test_yaml_is_read_as_its_writer_means_it(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "tokenizer: x\nvalidation: 1e-2\ndate: 2025-01-02\nsystem: Hi.\ndrop: duplicate\n"
        "sources:\n  2024: &first {path: a, limit: 5, system: Ho.}\n  no: {<<: *first, path: b}\n  c: c\n"
    )
    recipe = Recipe(tmp_path / "r.yaml")
    assert (float(recipe.validation), recipe.settings.date, recipe.keys.drop) == (0.01, "2025-01-02", ["duplicate"])
    assert [(name, its.limit) for name, its in recipe.sources.items()] == [("2024", 5), ("no", 5), ("c", None)]
    assert [(*its.paths, its.settings.system) for its in recipe.inputs] == [("a", "Ho."), ("b", "Ho."), ("c", "Hi.")]


def test_the_schema_file_is_current_and_valid():
    assert json.loads(SCHEMA_FILE.read_text()) == SCHEMA, "run `make docs`"
    jsonschema.Draft7Validator.check_schema(SCHEMA)


def test_the_schema_has_every_option_of_tokenize_balance_and_check():
    def options(function):
        return set(inspect.signature(function).parameters) - {
            "data",
            "dir",
            "progress",
            "out",
            "workers",
            "ray",
            "trust_remote_code",
        }

    assert options(packer.tokenize) <= set(SCHEMA["properties"])
    assert options(packer.balance) == set(SCHEMA["properties"]["balance"]["properties"])
    assert options(packer.check) - {"tokens_only"} == set(SCHEMA["properties"]["check"]["properties"])


def test_every_recipe_in_the_docs_is_valid_and_every_key_is_explained():
    page = (ROOT / "docs" / "recipes.md").read_text()
    whole = [block for block in re.findall(r"```yaml[^\n]*\n(.*?)```", page, re.DOTALL) if "sources:" in block]
    assert whole
    for text in [*whole, (SAMPLES / "recipe.yaml").read_text()]:
        jsonschema.validate(yaml.safe_load(text), SCHEMA)
    assert not [key for key in [*SCHEMA["properties"], *OF_A_SOURCE] if f"`{key}`" not in page]


KEYS = st.sampled_from([*SCHEMA["properties"], *OF_A_SOURCE, "dp", "fail_on", "prompt", "x"])
LEAVES = st.sampled_from([None, True, 0, 1, -1, 0.5, 2000, "", "x", "duplicate", "tools", "last"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=3
)


@settings(max_examples=400)
@given(st.booleans(), KEYS, VALUES)
def test_packer_and_an_editor_agree_on_what_is_valid(in_source, key, value):
    document = {"tokenizer": "x", "sources": {"a": {"path": "a"}}}
    (document["sources"]["a"] if in_source else document)[key] = value
    is_valid = jsonschema.Draft7Validator(SCHEMA).is_valid(document)
    try:
        plain(document, RecipeKeys)
    except Fault as fault:
        assert not is_valid or fault.keys[-1] in ("date", "encoding", "columns")  # no schema can make their checks
    else:
        assert is_valid


def test_paths_are_relative_to_the_recipe_and_not_to_the_current_folder(tmp_path, monkeypatch, tokenizer_named):
    folder = tmp_path / "odd [1] name"
    recipe = write_recipe(folder, {"a": chats(3), "b": {"path": "part*/*.jsonl"}}, tokenizer="model")
    (folder / "model").symlink_to(tokenizer_named("qwen"))
    (folder / "parts").mkdir()
    write_jsonl(folder / "parts" / "1.jsonl", chats(2, 1))
    write_jsonl(tmp_path / "a.jsonl", chats(9, 2))
    monkeypatch.chdir(tmp_path)
    packer.build(recipe.relative_to(tmp_path), workers=1)
    assert sorted(source for source, _ in places(tmp_path / "packed/train")) == ["a.jsonl"] * 3 + ["parts/1.jsonl"] * 2
    assert not [name for name, data in contents(tmp_path / "packed").items() if str(tmp_path.parent).encode() in data]
    (folder / "a.jsonl").unlink()
    with pytest.raises(PackerError, match="no such file"):
        packer.build(recipe)


def test_init_writes_a_recipe_that_builds_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "no: #1").mkdir()
    write_jsonl(tmp_path / "no: #1" / "faq.jsonl", chats(60))
    (tmp_path / "faq.csv").write_text("q,resp,id\nWhat is up?,The sky.,1\nWhat is down?,The ground.,2\n")
    result = packer.init(["faq.csv", "no: #1/*.jsonl", "no: #1/faq.jsonl"], out="recipes/r.yaml")
    assert result["sources"]["faq"] == {"path": "../faq.csv", "columns": {"prompt": "q", "completion": "resp"}}
    assert "guessed" in result["warnings"][0]
    text = (tmp_path / "recipes/r.yaml").read_text()
    assert "# Keys that are not read: id." in text
    jsonschema.validate(yaml.safe_load(text), SCHEMA)
    built = packer.build("recipes/r.yaml", workers=1)
    assert built["ok"] and [source["records"] for source in built["sources"].values()] == [2, 60, 60]
    assert built["sources"]["faq_2"]["dropped"] == {"duplicate": 60}

    with pytest.raises(PackerError, match="exists already"):
        packer.init("faq.csv", out="recipes/r.yaml")
    assert (tmp_path / "recipes/r.yaml").read_text() == text


def test_init_names_what_cannot_be_read_and_its_advice_works(tmp_path):
    data, recipe = write_jsonl(tmp_path / "a.jsonl", [*chats(3), {"messages": 5}]), tmp_path / "r.yaml"
    (warning,) = packer.init(data, out=recipe)["warnings"]
    assert "1 of the first 4 records cannot be read" in warning and "a.jsonl:4" in warning
    with pytest.raises(PackerError, match=r"(?s)r\.yaml:\d+: a\.jsonl:4: .*`skip_invalid: true`"):
        packer.build(recipe, out=tmp_path / "out", workers=1)
    recipe.write_text(recipe.read_text().replace("# skip_invalid", "skip_invalid"))
    assert packer.build(recipe, out=tmp_path / "out", workers=1)["sources"]["a"]["dropped"] == {"malformed": 1}


def test_the_encoding_that_init_is_given_goes_into_the_recipe_and_reads_the_source(tmp_path):
    (tmp_path / "a.csv").write_bytes("question,answer\nMi az?,Egy őz.\n".encode("cp852"))
    packer.init(tmp_path / "a.csv", out=tmp_path / "r.yaml", encoding="cp852")
    packer.build(tmp_path / "r.yaml", out=tmp_path / "out", workers=1)
    assert packer.inspect(tmp_path / "out/train", search="Egy őz.")["samples"]


@pytest.mark.parametrize("message", [call("f", x=1), assistant("A.", reasoning_content="Hm."), assistant("A.")])
def test_init_gives_the_default_model_a_template_for_tools_and_reasoning(message, tmp_path):
    data, is_plain = write_jsonl(tmp_path / "a.jsonl", [chat(user("Q?"), message)]), message == assistant("A.")
    assert (not packer.init(data, out=tmp_path / "r.yaml")["warnings"]) == is_plain
    assert Recipe(tmp_path / "r.yaml").settings.chat_template == ("model" if is_plain else "chatml")
    assert packer.build(tmp_path / "r.yaml", out=tmp_path / "out", workers=1)["ok"]
    packer.init(data, out=tmp_path / "other.yaml", tokenizer="Qwen/Qwen3-0.6B")
    assert Recipe(tmp_path / "other.yaml").settings.chat_template == "model"


def test_init_sees_that_data_is_of_preferences(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi?", "chosen": "Hello.", "rejected": "No."}])
    assert packer.init(data, out=tmp_path / "r.yaml")["warnings"] == []
    assert Recipe(tmp_path / "r.yaml").settings.task == "dpo"


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_init_drops_no_bad_answer_that_preference_data_means_to_show(task, tmp_path):
    answers = ("", "I will say it again and again. " * 30)
    pairs = [{"prompt": "Hi?", "chosen": "Hello.", "rejected": answer} for answer in answers]
    labelled = [{"prompt": "Hi?", "completion": answer, "label": False} for answer in answers]
    packer.init(write_jsonl(tmp_path / "a.jsonl", pairs if task == "dpo" else labelled), out=tmp_path / "r.yaml")
    recipe = Recipe(tmp_path / "r.yaml")
    assert recipe.settings.task == task and not {"empty_answer", "repetition"} & set(recipe.keys.drop)


@pytest.mark.parametrize("opening", ["", "It is "])
def test_init_finds_the_question_of_a_pair_under_another_name(opening, tmp_path):
    record = {"problem_id": "a-1", "problem": "Sky?", "chosen": f"{opening}Blue.", "rejected": f"{opening}Green."}
    result = packer.init(write_jsonl(tmp_path / "a.jsonl", [record]), out=tmp_path / "r.yaml")
    assert result["sources"]["a"]["columns"] == {"prompt": "problem"} and "guessed" in result["warnings"][0]
    assert Recipe(tmp_path / "r.yaml").settings.task == "dpo"
