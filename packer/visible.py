"""Users' text, with what a terminal or a browser would act on spelled out."""

import re

# Control characters but the tab and the newline, overrides of the text's direction, and bytes that are no UTF-8.
ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def visible_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")
