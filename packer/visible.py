"""Users' text, with what a terminal or a browser would act on spelled out."""

import os
import re
import shlex
import string

# Control characters but the tab and the newline, overrides of the text's direction, and bytes that are no UTF-8.
ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN = string.ascii_letters + string.digits + " /._-"


def visible(text: str) -> str:
    return ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def visible_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def command_on(folder: str, name: str, *arguments: object) -> str:
    """A packer command that works as it is printed, whatever the folder is called."""
    folder = f"./{folder}" if folder.startswith("-") else folder
    quoted = shlex.quote(folder)
    # Printing would change a control character, and messages put backticks around a command.
    if visible_line(folder) != folder or "`" in folder:
        spelled = (chr(byte) if chr(byte) in _PLAIN else f"\\x{byte:02x}" for byte in os.fsencode(folder))
        quoted = f"$'{''.join(spelled)}'"
    return f"packer {name} {quoted} {shlex.join(map(str, arguments))}".rstrip()
