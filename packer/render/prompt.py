"""On what a template's generation prompt can depend, as far as its source shows. In doubt, it does.

That decides how often the prompt is rendered: never if it is fixed, once for each markup if it follows the roles, and
for every answer if it can depend on details, such as the words of a message.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jinja2 import nodes

OF_THE_RECORD = frozenset(("messages", "tools", "documents"))
TEXT_KEYS = ("content", "text", "reasoning_content", "reasoning", "thinking", "arguments", "values", "items")
NAME_KEYS = ("name", "id", "tool_call_id")  # details only in a comparison, since templates keep them to write later
SPELLING_OUT = ("tojson", "string", "pprint", "items")  # filters that show all texts of a value
TYPE_TESTS = ("defined", "undefined", "none", "string", "sequence", "iterable", "mapping")
COMPARING = (nodes.Compare, nodes.Operand)
DETAILS = "(details)"  # among the names: a message's words, or a count


class PromptInputs(NamedTuple):
    names: set[str]
    is_fixed: bool
    reads_details: bool


class _Statement(NamedTuple):
    reads: set[str]  # also what the conditions around it read
    sets: set[str]


def prompt_inputs(tree: nodes.Template) -> PromptInputs:
    statements = list(_statements(tree.body, set()))
    asking = {"add_generation_prompt"}
    while more := {name for reads, sets in statements if reads & asking for name in sets} - asking:
        asking |= more
    names = {name for reads, _ in statements if reads & asking for name in reads}
    while more := {name for reads, sets in statements if sets & names for name in reads} - names:
        names |= more
    is_fixed = names.isdisjoint(OF_THE_RECORD)
    return PromptInputs(names, is_fixed, not is_fixed and DETAILS in names)


def _statements(body: Iterable[nodes.Node], conditions: set[str]) -> Iterator[_Statement]:
    for node in body:
        if isinstance(node, nodes.If):
            tests = conditions
            for branch in (node, *node.elif_):
                tests = tests | _reads(branch.test)
                yield from _statements(branch.body, tests)
            yield from _statements(node.else_, tests)
        elif isinstance(node, nodes.For):
            tests = conditions | _decide_rounds(node)
            yield _Statement(tests, _sets(node.target))
            yield from _statements(node.body + node.else_, tests)
        elif isinstance(node, nodes.Output):  # to write a text is not to look at it
            choices = [_reads(choice.test) for choice in node.find_all(nodes.CondExpr)]
            yield _Statement(conditions.union(_reads(node) - {DETAILS}, *choices), set())
        elif isinstance(node, nodes.AssignBlock):
            yield from _statements(node.body, conditions)
            yield _Statement(conditions | _reads(node), _sets(node.target))
        else:
            yield _Statement(conditions | _reads(node), _sets(node))


def _decide_rounds(loop: nodes.For) -> set[str]:
    names = _reads(loop.iter)
    owners = [part.node for part in loop.find_all((nodes.Getattr, nodes.Getitem))]  # type: ignore[attr-defined]
    if isinstance(loop.target, nodes.Name) and nodes.Name(loop.target.name, "load") in owners:
        names -= {DETAILS} if isinstance(loop.iter, nodes.Getattr | nodes.Getitem) else set()  # parts, not letters
    exits = [it.test for it in loop.find_all(nodes.If) if it.find(nodes.Break) or it.find(nodes.Continue)]
    return names.union(*map(_reads, filter(None, (loop.test, *exits))))


def _reads(node: nodes.Node) -> set[str]:
    """`ns.found` is a name of its own, and `ns.*` stands for all attributes of a namespace that is handed on whole."""
    if isinstance(node, nodes.Name):
        return {node.name, f"{node.name}.*"} if node.ctx == "load" else set()
    if isinstance(node, nodes.Const):
        is_count = type(node.value) is int and node.value > 1
        return {DETAILS} if node.value in TEXT_KEYS or is_count else set()
    # The key in `"content" in message`, and the type in `part.type == "text"`, look at no text.
    children = [it for it in node.iter_child_nodes() if not (isinstance(node, COMPARING) and _is_text(it))]
    names = set().union(*map(_reads, children))
    if isinstance(node, nodes.Compare) and (_counts_to_one(node) or any(key in NAME_KEYS for key in _keys_in(node))):
        return names | {DETAILS}
    if isinstance(node, nodes.Getattr):
        if isinstance(owner := node.node, nodes.Name):
            names = {owner.name, f"{owner.name}.{node.attr}"}
        return names | {DETAILS} if node.attr in TEXT_KEYS else names
    if isinstance(node, nodes.Test) and node.name in TYPE_TESTS:
        return names - {DETAILS}
    is_detail = isinstance(node, nodes.Test | nodes.Filter) and node.name in ("odd", "even", *SPELLING_OUT)
    return names | {DETAILS} if is_detail else names


def _counts_to_one(comparison: nodes.Compare) -> bool:
    """As `tools|length > 1` does. Elsewhere a 1 is no count, but a step to the next message or the last."""
    sides = [comparison.expr, *(operand.expr for operand in comparison.ops)]
    has_length = any(isinstance(side, nodes.Filter) and side.name in ("length", "count") for side in sides)
    return has_length and nodes.Const(1) in sides


def _keys_in(node: nodes.Node) -> list:
    return [it.attr for it in node.find_all(nodes.Getattr)] + [it.value for it in node.find_all(nodes.Const)]


def _is_text(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and isinstance(node.value, str)


def _sets(node: nodes.Node) -> set[str]:
    parts = [node, *node.find_all((nodes.Name, nodes.NSRef))]
    attributes = {f"{it.name}.{attr}" for it in parts if isinstance(it, nodes.NSRef) for attr in (it.attr, "*")}
    if isinstance(node, nodes.Macro):
        return {node.name, *attributes}
    return attributes | {it.name for it in parts if isinstance(it, nodes.Name) and it.ctx == "store"}
