"""Syntax trees as pre-order words, from py150's JSON or from Python source. Nothing recurses."""

import ast
import string
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from relit.runtime.errors import RelitError

# By node type: what its value counts as, and what the type itself counts as.
_VALUE_KINDS = {
    "attr": "attribute",
    "Num": "number",
    "NameLoad": "name",
    "NameStore": "name",
    "NameDel": "name",
    "NameParam": "parameter",
    "Str": "string",
}
_TYPE_KINDS = {
    "Call": "call",
    "Assign": "assign",
    "Return": "return",
    "ListLoad": "list",
    "ListStore": "list",
    "ListComp": "list",
    "Dict": "dict",
    "DictComp": "dict",
    "Raise": "raise",
}
# A token's kind is its position here plus one, or zero for any other token.
KINDS = tuple(dict.fromkeys([*_VALUE_KINDS.values(), *_TYPE_KINDS.values()]))
_KIND_NUMBERS = {kind: number for number, kind in enumerate(KINDS, 1)}

# Angle brackets are escaped, so that no value can spell a special token.
_UNESCAPED = "".join(sorted(set(string.punctuation) - set("%<>")))
_JOINS_THE_TYPE = (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "bases", "decorator_list")
_VALUE_FIELDS = ("id", "name", "arg")
_IGNORED_FIELDS = ("type_comment", "type_ignores")

# A type, and a value if the node has one.
Node = tuple[str, str | None]
_Branch = tuple[str, str | None, list[Any]]


def as_record(nodes: Iterable[Node]) -> dict[str, Any]:
    """`text` has one word per type or value, and `kinds` one byte per word."""
    words, kinds = [], []
    for node_type, value in nodes:
        words.append(_word(node_type))
        kinds.append(_TYPE_KINDS.get(node_type, ""))
        if value is not None:
            words.append(_word(value))
            kinds.append(_VALUE_KINDS.get(node_type, ""))
    return {"text": " ".join(words), "kinds": bytes(_KIND_NUMBERS.get(k, 0) for k in kinds)}


def _word(value: str) -> str:
    return quote(value, safe=_UNESCAPED, errors="surrogatepass") or "<empty>"


def py150_nodes(tree: Any) -> Iterator[Node]:
    """Walk a list of nodes that name their children by index, from the first."""
    if not isinstance(tree, list):
        raise RelitError(f"a py150 tree is a JSON list of nodes, not {tree!r:.60}")
    if tree[-1:] == [0]:  # The 150k JavaScript set ends each list so.
        tree = tree[:-1]
    unseen = set(range(len(tree)))
    stack: list[Any] = [0] if tree else []
    while stack:
        index = stack.pop()
        if type(index) is not int or index not in unseen:
            raise RelitError(f"the child {index!r:.20} is not a node, or is reached twice")
        unseen.remove(index)
        node = tree[index]
        if not (isinstance(node, dict) and isinstance(node.get("type"), str)):
            raise RelitError(f"node {index} needs a 'type', but is {node!r:.60}")
        value, children = node.get("value"), node.get("children") or []
        if not isinstance(children, list):
            raise RelitError(f"the 'children' of node {index} must be a list of indices")
        yield node["type"], None if value is None else str(value)
        stack += reversed(children)
    if unseen:
        raise RelitError(f"node {min(unseen)} cannot be reached from the root, node 0")


def python_nodes(source: bytes) -> Iterator[Node]:
    """Walk a module's tree under py150's names. Raises whatever `ast.parse` does."""
    with warnings.catch_warnings(action="ignore"):  # About escapes in other people's code.
        stack: list[ast.AST | _Branch] = [ast.parse(source)]
    while stack:
        item = stack.pop()
        node_type, value, children = _branch(item) if isinstance(item, ast.AST) else item
        yield node_type, value
        stack += reversed(children)


def _branch(node: ast.AST) -> _Branch:
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        return (*_constant(node.value), [])
    node_type = "NameParam" if isinstance(node, ast.arg) else type(node).__name__
    value = None
    children: list[Any] = []
    for field, content in ast.iter_fields(node):
        if field in _IGNORED_FIELDS:
            continue
        if isinstance(node, ast.ImportFrom) and field == "module":
            value = "." * node.level + (content or "")
        elif isinstance(content, str) and field in _VALUE_FIELDS:
            value = content
        else:
            members: list[Any] = []
            for member in content if isinstance(content, list) else [content]:
                if isinstance(member, _JOINS_THE_TYPE):
                    node_type += type(member).__name__
                elif isinstance(member, ast.AST):
                    members.append(member)
                elif isinstance(member, str):
                    members.append(("attr" if field == "attr" else "identifier", member, []))
            is_block = field in _BLOCKS and isinstance(content, list)
            named = isinstance(node, ast.arguments) or (is_block and type(node) is not ast.Module)
            children += [(field, None, members)] if named and members else members
    return node_type, value, children


def _constant(value: Any) -> Node:
    """As Python 2 parsed it, which is what py150 holds."""
    if value is None or isinstance(value, bool):
        return "NameLoad", str(value)
    if value is Ellipsis:
        return "Ellipsis", None
    if isinstance(value, str | bytes):
        return "Str", value if isinstance(value, str) else value.decode("latin-1")
    return "Num", repr(value)
