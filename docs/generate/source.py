"""Signatures and docstrings, read from the source so that they appear as they were written."""

import ast
import inspect
import textwrap
from dataclasses import dataclass
from itertools import pairwise

WIDTH = 100


@dataclass(frozen=True)
class Member:
    """A field, attribute, property or method of a class."""

    name: str
    doc: str
    annotation: str = ""
    default: str | None = None
    method: ast.FunctionDef | None = None


def definition(thing: object) -> ast.FunctionDef | ast.ClassDef:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def docstring(thing: object) -> str:
    """Its own: not an inherited one, nor the one that `dataclass` makes up."""
    return ast.get_docstring(definition(thing)) or ""


def members(kind: type) -> dict[str, Member]:
    """What the class and its bases in distopt define, in the source's order."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("distopt."):
            found |= _members(definition(base).body)
    return found


def parameters(function: ast.FunctionDef) -> list[str]:
    """With their annotations and defaults, and without `self`."""
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    words = list(map(_parameter, positional, defaults))
    if args.vararg or args.kwonlyargs:
        words.append("*" + (_parameter(args.vararg) if args.vararg else ""))
    words += map(_parameter, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        words.append("**" + _parameter(args.kwarg))
    return [word for word in words if word not in ("self", "cls")]


def constructor(kind: type) -> list[str]:
    """The parameters of its `__init__`, or else its fields."""
    found = members(kind)
    if "__init__" in found:
        return parameters(found["__init__"].method)
    words = []
    for it in found.values():
        if it.name in kind.__dataclass_fields__:
            if kind.__dataclass_fields__[it.name].kw_only and "*" not in words:
                words.append("*")
            words.append(f"{it.name}: {it.annotation}" + (f" = {it.default}" if it.default else ""))
    return words


def signature(name: str, words: list[str], returns: ast.expr | None = None) -> str:
    end = f" -> {_annotation(returns)}" if returns else ""
    line = f"{name}({', '.join(words)}){end}"
    if len(line) <= WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {word},\n" for word in words) + f"){end}"


def _members(body: list[ast.stmt]) -> dict[str, Member]:
    found = {}
    for node, after in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef):
            doc = ast.get_docstring(node) or ""
            if any(ast.unparse(it).endswith("property") for it in node.decorator_list):
                found[node.name] = Member(node.name, doc, _annotation(node.returns))
                continue
            found[node.name] = Member(node.name, doc, method=node)
            if node.name == "__init__":
                found = _attributes(node) | found
        elif isinstance(node, ast.AnnAssign):
            name, default = ast.unparse(node.target), node.value and _value(node.value)
            found[name] = Member(name, _string(after), _annotation(node.annotation), default)
    return found


def _attributes(init: ast.FunctionDef) -> dict[str, Member]:
    """Those that `__init__` assigns with a docstring."""
    found = {}
    for node, after in pairwise(init.body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and (doc := _string(after)):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            if isinstance(target, ast.Attribute):
                annotation = _annotation(getattr(node, "annotation", None))
                found[target.attr] = Member(target.attr, doc, annotation)
    return found


def _string(node: ast.stmt | None) -> str:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return inspect.cleandoc(node.value.value) if is_text else ""


def _parameter(arg: ast.arg, default: ast.expr | None = None) -> str:
    text = arg.arg + (f": {_annotation(arg.annotation)}" if arg.annotation else "")
    return text + (f" = {_value(default)}" if default else "")


def _annotation(node: ast.expr | None) -> str:
    """Without the quotes of a forward reference."""
    text = _value(node) if node else ""
    return text if "Literal" in text else text.replace('"', "")


def _value(node: ast.expr) -> str:
    return ast.unparse(node).replace("'", '"')
