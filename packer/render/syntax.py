"""What the source of a template shows without being run."""

import re
from collections.abc import Iterator

from jinja2 import nodes

_THOUGHT_NAME = r"[^\s<>\[\]/]*(?:think|thought|reason)[^\s<>\[\]/]*"
THOUGHT = re.compile(rf"[<\[]{_THOUGHT_NAME}[>\]]", re.IGNORECASE)
END_OF_THOUGHT = re.compile(rf"[<\[]/{_THOUGHT_NAME}[>\]]", re.IGNORECASE)


def names_read(node: nodes.Node) -> set[str]:
    return {name.name for name in node.find_all(nodes.Name) if name.ctx == "load"}


def tags_acted_on(tree: nodes.Template) -> set[str]:
    """Tags such as `</think>` that the template looks for, with the tags that open what they close."""
    tags = {text for text in map(str.strip, _tested_texts(tree)) if re.fullmatch(r"[<\[/]\S{2,40}", text)}
    return tags | {tag[0] + tag[2:] for tag in tags if tag.startswith(("</", "[/"))}


def closing_tag(opening: str) -> str:
    return f"{opening[0]}/{opening[1:]}"


def _tested_texts(tree: nodes.Template) -> Iterator[str]:
    """The constants that a template compares with, passes to a method or a filter, or keeps in a variable."""
    values: list[nodes.Node] = [node.node for node in tree.find_all(nodes.Assign)]
    for comparison in tree.find_all(nodes.Compare):
        values += [comparison.expr, *(operand.expr for operand in comparison.ops)]
    values += [arg for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Getattr) for arg in call.args]
    values += [arg for call in tree.find_all(nodes.Filter) for arg in call.args]
    return (node.value for node in values if isinstance(node, nodes.Const) and isinstance(node.value, str))
