"""A recipe's keys as a JSON Schema. `make docs` writes it to packer/recipe.schema.json, for editors."""

from pathlib import Path
from typing import Any

from packer.arguments import REQUIRED, Kind, kinds_of, options_of
from packer.model import Json
from packer.options import RecipeKeys
from packer.wording import in_keys

SCHEMA_FILE = Path(__file__).parents[1] / "recipe.schema.json"
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
BOUNDS = {"at least": "minimum", "above": "exclusiveMinimum", "at most": "maximum", "below": "exclusiveMaximum"}


def recipe_schema() -> Json:
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "description": "A recipe for `packer build`."}
    return head | _schema_of(RecipeKeys)


def _schema_of(annotation: Any) -> Json:
    forms = [_form_of(kind) for kind in kinds_of(annotation)]
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _form_of(kind: Kind) -> Json:
    least = 0 if kind.may_be_empty else 1
    if kind.type is Any:
        return {}
    if kind.choices:
        return {"enum": list(kind.choices)}
    if kind.type is list:
        item = _schema_of(kind.parts[0])
        return {"anyOf": [item, {"type": "array", "items": item, "minItems": least}]}
    if kind.type is dict:
        keys, values = map(_schema_of, kind.parts)
        return {"type": "object", "propertyNames": keys, "additionalProperties": values, "minProperties": least}
    if kind.is_table:
        options = options_of(kind.type).values()
        return {
            "type": "object",
            "properties": {
                key.name: {"description": in_keys(key.help), **_schema_of(key.annotation)} for key in options
            },
            "required": [key.name for key in options if key.default is REQUIRED],
            "additionalProperties": False,
        }
    bounds = {BOUNDS[words]: bound for words, bound in kind.bounds.items()}
    return {"type": TYPES[kind.type], **bounds} | ({"minLength": least} if least else {})
