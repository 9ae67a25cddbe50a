"""What folders of formats 1 and 2 lack. It is filled in as they are read, and nothing on disk changes.

Their columns stay as they are: an answer has the role `assistant`, and format 1 has no hash of the record.
"""

from packer.model import MOSS_FIELDS, Json

# By what is read: the keys that it may lack, with the values that its release worked by.
LACKED: dict[str, Json] = {
    "tokens": {
        "settings": {"columns": {}, "split": None, "subset": None, "encoding": None, "system": None}
        | {"strip": [], "add_tokens": False, "task": "sft", "weights": {}}
        | {"image_folder": None, "fetch_images": False, "image_options": {}},
        "counts": {"markup": {}, "changed_by_reason": {}, "input_warnings": []},
        "templates": None,  # format 1 has only their fingerprint
        "stops": None,  # stops.py then finds them in the samples
    },
    "shards": {
        "settings": {"pad_to": 1, "epochs": 1, "from_step": None, "share_prefixes": False},
        "task": "sft",
        "architecture": None,
        "epoch_starts": [0],
        "phase_starts": [],
        "resumed": None,
    },
    "facts": {
        "stops_generation": [],
        "context_length": None,
        "new_tokens": [],
        "embedding_size": None,
        "is_sentencepiece": False,
        "cuts_before": [],
    },
}


def upgraded(kind: str, stored: Json) -> Json:
    """An older manifest of that kind, or the "facts" of a tokenizer, as today's code expects it."""
    today = _filled(stored, LACKED.get(kind, {}))
    if kind == "tokens":
        is_format_1, settings = today["format_version"] == 1, today["settings"]
        hash_column = "record_hash"
        while hash_column in settings["keep"]:  # in format 2 it gave way to a kept field
            hash_column += "_"
        today["hash_column"] = None if is_format_1 else hash_column
        today["warnings_not_sought"] = ["no_thought"] if is_format_1 else []
        if settings["chat_template"] == "moss" or "moss" in today["counts"]["markup"]:
            today["stops"] = [MOSS_FIELDS[-1].marker]
    if kind == "shards" and today["resumed"]:
        first_step = today["epoch_starts"][today["resumed"]["epoch"]]
        trained = sum(today["trained_tokens_by_step"][first_step : today["settings"]["from_step"]])
        today["resumed"] = {"trained_tokens": trained} | today["resumed"]
        earlier = today["resumed"]["earlier_settings"]
        today["resumed"]["earlier_settings"] = [_filled(settings, LACKED[kind]["settings"]) for settings in earlier]
    return today


def _filled(stored: Json, lacked: Json) -> Json:
    filled = dict(stored)
    for key, value in lacked.items():
        filled[key] = _filled(stored.get(key, {}), value) if isinstance(value, dict) else stored.get(key, value)
    return filled
