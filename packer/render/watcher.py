"""Finds out whether a template looks at the words of a conversation's texts, or only writes them.

It renders a conversation whose texts hold a mark, and refuses each operation on a marked value but those that come
out alike for any text that is not blank and has none of the template's tags: to strip it of white space or of
newlines, to ask for its type or whether it is empty, or to look for a tag. If the rendering passes, all such texts take
the same way through it.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce, wraps
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.compiler import CodeGenerator
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from packer.render.sandbox import Sandbox, TemplateRefused

MARK = "@8473^"
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "gt", "lt")},
    "gteq": operator.ge,
    "lteq": operator.le,
    "in": lambda item, container: item in container,
    "notin": lambda item, container: item not in container,
}
FOR_ANYTHING = {"default", "d", "safe", "counted", "small", "defined", "undefined", "none", "string", "mapping"}
FOR_ANYTHING |= {"iterable", "sequence", "boolean", "true", "false", "number", "integer", "float", "callable"}
# These hand a container's items on. The tests and filters that they call are watched on their own.
FOR_CONTAINERS = {"list", "first", "last", "length", "count", "reverse", "items", "join", "map", "get", "keys"}
FOR_CONTAINERS |= {"values", "select", "reject", "selectattr", "rejectattr", "sliced", "looped"}
STRIPS = {"trim", "strip", "lstrip", "rstrip"}
SEARCHES = {"startswith", "endswith", "split", "rsplit", "replace", "partition", "rpartition"}


class Length:
    """Of a text. It may only be compared with 0."""

    def __repr__(self) -> NoReturn:
        raise TemplateRefused


class Watcher(Sandbox):
    code_generator_class = CodeGenerator  # so that every operation goes through the methods below

    def __init__(self, source: str, name: str, tags: set[str]) -> None:
        self._tags = tags
        super().__init__(source, name)

    def rewritten(self, tree: nodes.Template) -> nodes.Template:
        tree = super().rewritten(tree)
        self.filters.update(sliced=lambda value, *ends: value[slice(*ends)], looped=lambda value: value)
        self.filters = {name: self._watched(name, function) for name, function in self.filters.items()}
        self.tests = {name: self._watched(name, function) for name, function in self.tests.items()}
        self.filters.update(compared=self._compared, key=_unmarked)
        return _Operators().visit(tree)

    def _watched(self, name: str, function: Any) -> Any:
        bound = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes such a function its context first

        @wraps(function)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            subject, *options = *arguments[bound:], *keywords.values()
            if name in ("length", "count") and isinstance(subject, str) and MARK in subject:
                return Length()
            self._require_harmless(name, subject, options)
            return function(*arguments, **keywords)

        return watched

    def _require_harmless(self, name: str, subject: Any, options: list) -> None:
        if name in FOR_ANYTHING:
            return
        _unmarked(options)
        first = options[0] if options else None
        if not isinstance(subject, str):
            is_harmless = name in FOR_CONTAINERS
        elif name in STRIPS:
            is_harmless = first in (None, "\n")
        else:
            is_harmless = name in SEARCHES and isinstance(first, str) and first in self._tags
        if not is_harmless:
            _unmarked(subject)

    def _compared(self, left: Any, name: str, right: Any) -> bool:
        if type(left) is Length and right == 0:
            left = 1
        asks_if_empty = name in ("eq", "ne") and not (left and right)
        is_search = name in ("in", "notin") and isinstance(left, str) and MARK not in left
        if not (asks_if_empty or (is_search and (isinstance(right, dict) or left in self._tags))):
            _unmarked([left, right])
        return COMPARISONS[name](left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if attribute in ("format", "format_map"):  # the sandbox hides whose method that is
            _unmarked(obj)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _unmarked([argument, obj if isinstance(obj, str) else None])
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Callable, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        hands_on = isinstance(function, Macro) or (function is self.globals["namespace"] and not args)
        if not hands_on:
            options = [*args, *(value for name, value in kwargs.items() if not name.startswith("_"))]
            self._require_harmless(getattr(function, "__name__", ""), getattr(function, "__self__", None), options)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return super().call_binop(context, operator, _unmarked(left), _unmarked(right))


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict | list | tuple | type({}.values()) | type({}.items())):
        items: Any = value.values() if isinstance(value, dict) else value
        for item in items:
            _unmarked(item)
    elif isinstance(value, Length | Iterator | Namespace) or (isinstance(value, str) and MARK in value):
        raise TemplateRefused
    return value


class _Operators(NodeTransformer):
    """Turns into filters what Jinja would compile to Python's own operators."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        lefts = [node.expr, *(operand.expr for operand in node.ops)]
        steps: list[nodes.Node] = [
            _filter("compared", left, nodes.Const(operand.op), operand.expr)
            for left, operand in zip(lefts, node.ops, strict=False)
        ]
        return reduce(partial(nodes.And, lineno=node.lineno), steps)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if not isinstance(node.arg, nodes.Slice):
            return node
        ends = [end or nodes.Const(None) for end in (node.arg.start, node.arg.stop, node.arg.step)]
        return _filter("sliced", node.node, *ends)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filter("looped", node.iter)
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = _filter("key", node.key)
        return node


def _filter(name: str, subject: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(subject, name, list(arguments), [], None, None, lineno=subject.lineno or 1)
