"""Jinja as transformers sets it up for chat templates, with limits on a rendering's steps and on the size of its texts.

Both are counted, so that a record passes or fails alike on any machine and under any load.
"""

import json
import threading
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment

from packer.errors import InvalidRecord, PackerError
from packer.model import Json, JsonText
from packer.render import bounds
from packer.render.compiler import Compiler, PlainNamespace

MAX_STEPS = 20_000_000  # rounds of a loop, and calls
ADDED_BY_JINJA = ("_loop_vars", "_block_vars")


class Steps:
    """The count for all the renderings of one conversation."""

    spent = 0

    def can_be_spent(self, times: int) -> bool:
        return self.spent * times <= MAX_STEPS


class TemplateRefused(Exception):
    """The template raised an error on these messages."""


class _GenerationTag(Extension):
    """Accept the markers that transformers reads. packer has no need of them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Dict:
    """In place of the class itself, through which `dict.clear(message)` would pass the sandbox."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict:
        return dict(*args, **kwargs)


class Sandbox(ImmutableSandboxedEnvironment):
    """One compiled template."""

    intercepted_binops = frozenset(("**", "*", "%"))
    code_generator_class: type[CodeGenerator] = Compiler

    def __init__(self, source: str, name: str) -> None:
        # The optimizer would run parts of the template while it compiles them, outside the limits.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols], optimized=False
        )
        self.source, self.name = source, name
        self.concat = bounds.joined  # type: ignore[assignment]
        self.absent = cache(lambda key: self.undefined(obj={}, name=key))
        self._steps = Steps()
        self._lock = threading.Lock()  # runs in several threads share a compiled template, and so its count of steps
        self.filters.update(
            {name: bounds.bounded(name, self.filters[name]) for name in bounds.INFLATING & self.filters.keys()}
        )
        self.filters.update(tojson=to_json, counted=self._counted, small=bounds.small)
        self.globals.update(raise_exception=_refuse, namespace=PlainNamespace)
        self.globals["dict"] = _Dict()
        try:
            tree = self.rewritten(self.parse(source))
            "".join(str(node.value) for node in tree.find_all(nodes.Const)).encode()  # no half of a character
            self.template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError, UnicodeError) as error:
            raise PackerError(
                f"{name}: line {getattr(error, 'lineno', 1)} of the chat template is not valid Jinja ({error}).",
                "Fix it, or name another with --chat-template.",
            ) from None

    def rewritten(self, tree: nodes.Template) -> nodes.Template:
        """Work can run away only in loops and calls, and a text can keep doubling only in a variable or an argument."""
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        for assignment in tree.find_all(nodes.Assign):
            if isinstance(assignment.node, nodes.Add | nodes.Concat):
                assignment.node = nodes.Filter(assignment.node, "small", [], [], None, None, lineno=assignment.lineno)
        return tree

    def render(self, variables: Json, steps: Steps) -> str:
        context = Context(self, {**self.globals, **variables}, None, self.template.blocks)
        try:
            with self._lock:
                self._steps = steps
                return bounds.joined(self.template.root_render_func(context))
        except bounds.PastLimit as limit:
            detail = f"the chat template of {self.name} {limit}, which is the limit."
            raise InvalidRecord("too_large", detail, "Shorten or remove the record") from None
        except MemoryError:  # a fault of the machine, and not of the record
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise TemplateRefused(str(error) or type(error).__name__) from None

    def method(self, context: Context, owner: Any, name: str) -> Callable:
        return partial(self.call, context, self.getattr(owner, name))

    def call(self, context: Context, function: Callable, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self._spend(1)
        bounds.require_small_call(function, args)
        if type(function) is Macro or function is PlainNamespace:  # they always pass the sandbox's slow checks
            return function(*args, **{name: value for name, value in kwargs.items() if name not in ADDED_BY_JINJA})
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        bounds.require_small(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def _counted(self, items: Iterable) -> Iterable:
        """A loop pays for all its rounds at its start."""
        items = items if hasattr(items, "__len__") else list(items)
        self._spend(len(items))  # type: ignore[arg-type]
        return items

    def _spend(self, count: int) -> None:
        self._steps.spent += count
        if self._steps.spent > MAX_STEPS:
            raise bounds.PastLimit(f"takes more than {MAX_STEPS:,} steps")


@lru_cache(8)
def compiled(source: str, name: str) -> Sandbox:
    """Records with other template variables share the compiled template."""
    return Sandbox(source, name)


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """As transformers defines `tojson`. Jinja's own filter escapes HTML and sorts keys."""
    if type(value) is JsonText:
        return str(value)
    return _json_encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys)(value)


@lru_cache(16)
def _json_encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> Callable[[Any], str]:
    """A record holds no cycle, so there is no need to look for one."""
    options = {"ensure_ascii": ensure_ascii, "indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.JSONEncoder(check_circular=False, **options).encode


def _refuse(message: str) -> NoReturn:
    raise TemplateRefused(message)
