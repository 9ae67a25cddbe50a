"""Jinja's own compiler, with the commonest operations of a template written out in place.

In the sandbox, `message.role` is a chain of calls and checks, and those took most of a rendering's time. Here it is

    (t['role'] if 'role' in t else UNDEFINED) if type(t := message) is dict else environment.getattr(t, 'role')

Each shortcut is for an exact type on which the sandbox's checks always pass. All else goes the sandbox's way.
"""

from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.utils import Namespace

DICT_ATTRIBUTES = frozenset(dir(dict))
LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "length", "previtem", "nextitem"))
# None of these changes its owner, or makes a much larger value.
METHODS = dict.fromkeys(("startswith", "endswith", "strip", "lstrip", "rstrip", "split"), "str")
METHODS |= dict.fromkeys(("get", "items", "keys", "values"), "dict")


class PlainNamespace(Namespace):
    """Jinja's own runs Python for each look at an attribute.

    As in transformers, no name starts with `_`. Libraries call hooks such as `__html__` past the sandbox's checks.
    """

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name[0] == "_":
            raise SecurityError(f"the name {name!r} in a namespace is unsafe.")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class Compiler(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._namespaces = {reference.name for reference in node.find_all(nodes.NSRef)}
        self.writeline("from packer.render.compiler import PlainNamespace")
        super().visit_Template(node, frame)

    def visit_AssignBlock(self, node: nodes.AssignBlock, frame: Frame) -> None:
        """Jinja checks only a plain `set`. With a block, a template could change the record, or a later one's input."""
        if isinstance(node.target, nodes.NSRef):
            self.writeline(f"if not isinstance({frame.symbols.ref(node.target.name)}, Namespace):")
            self.write(" raise TemplateRuntimeError('cannot assign attribute on non-namespace object')")
        super().visit_AssignBlock(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        owner, name = self.temporary_identifier(), node.attr
        slowly = f"environment.getattr({owner}, {name!r})"
        variable = node.node.name if isinstance(node.node, nodes.Name) else None
        if variable == "loop" and name in LOOP_ATTRIBUTES:
            self._by_type(owner, node.node, frame, "LoopContext", f"{owner}.{name}", slowly)
        elif variable in self._namespaces:
            quickly = f"({owner}.__dict__[{name!r}] if {name!r} in {owner}.__dict__ else {slowly})"
            self._by_type(owner, node.node, frame, "PlainNamespace", quickly, slowly)
        elif name in DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._by_type(owner, node.node, frame, "dict", _value_of(owner, name), slowly)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if type(key) is not str or key in DICT_ATTRIBUTES:
            super().visit_Getitem(node, frame)
            return
        owner = self.temporary_identifier()
        self._by_type(owner, node.node, frame, "dict", _value_of(owner, key), f"environment.getitem({owner}, {key!r})")

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        has_plain_arguments = not (node.kwargs or node.dyn_args or node.dyn_kwargs or forward_caller)
        if not (isinstance(method, nodes.Getattr) and method.attr in METHODS and has_plain_arguments):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        owner, name = self.temporary_identifier(), method.attr
        slowly = f"environment.method(context, {owner}, {name!r})"
        self._by_type(owner, method.node, frame, METHODS[name], f"{owner}.{name}", slowly)
        self.write("(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def _by_type(self, owner: str, value: nodes.Node, frame: Frame, kind: str, quickly: str, slowly: str) -> None:
        self.write(f"({quickly} if type({owner} := ")
        self.visit(value, frame)
        self.write(f") is {kind} else {slowly})")


def _value_of(owner: str, key: str) -> str:
    return f"({owner}[{key!r}] if {key!r} in {owner} else environment.absent({key!r}))"
