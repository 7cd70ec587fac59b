"""Finds the variables whose value is both read by further code and handed out: returned, stored, or given a hook.

Whoever gets such a tensor may ask for its gradient, of which any part that arose within one autograd node would be
missing. So it must be computed before its readers are recorded.
"""

import ast
import itertools
from collections.abc import Iterator, Sequence

_READ, _HANDED_OUT = 1, 2
#: By variable: for each way through the remaining code, what it does with the present value.
_Fates = dict[str, set[int]]


def shared_variables(definition: ast.FunctionDef) -> dict[ast.AST, list[str]]:
    """By assignment, and for the arguments by the definition itself."""
    found: dict[ast.AST, list[str]] = {}
    fates = _before(definition.body, {}, found)
    arguments = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    found[definition] = _shared(arguments, fates)
    return found


def _shared(names: Sequence[str], fates: _Fates) -> list[str]:
    return [name for name in names if _READ | _HANDED_OUT in fates.get(name, ())]


def _before(statements: Sequence[ast.stmt], after: _Fates, found: dict[ast.AST, list[str]]) -> _Fates:
    fates = dict(after)
    for statement in reversed(statements):
        if isinstance(statement, ast.If):
            fates = _either(_before(statement.body, fates, found), _before(statement.orelse, fates, found))
        elif isinstance(statement, (ast.For, ast.While)):
            for _ in range(2):
                fates = _either(fates, _before(statement.body, fates, found))
        elif isinstance(statement, ast.Return):
            fates = {}
            _use(fates, statement.value, {_HANDED_OUT})
        elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            # To drop an entry, as a decorator may do to its keywords, hands the others to nobody.
            owner = None if _callee(call) == "pop" else getattr(call.func, "value", None)
            for part in (owner, *call.args, *call.keywords):
                _use(fates, part, {_HANDED_OUT})
        elif isinstance(statement, ast.AugAssign):
            is_list = isinstance(statement.value, (ast.Tuple, ast.List))
            _use(fates, statement.value, {_HANDED_OUT if is_list else _READ})
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            parts = [part for target in targets for part in _parts(target)]
            names = [part.id for part in parts if isinstance(part, ast.Name)]
            found[statement] = _shared(names, fates)
            inherited = set().union(*(fates.pop(name, {0}) for name in names))
            _use(fates, statement.value, inherited if len(names) == len(parts) else {_HANDED_OUT})
    return fates


def _either(first: _Fates, second: _Fates) -> _Fates:
    return {name: first.get(name, {0}) | second.get(name, {0}) for name in first.keys() | second.keys()}


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    """What it holds as it is, if it makes a container; else itself."""
    is_joined = isinstance(node, ast.BinOp) and any(
        isinstance(x, (ast.Tuple, ast.List)) for x in (node.left, node.right)
    )
    # By its capital, a class such as a named tuple.
    is_record = isinstance(node, ast.Call) and (_callee(node)[:1].isupper() or _callee(node) in ("dict", "grad"))
    if is_joined or is_record or isinstance(node, (ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.keyword, ast.IfExp)):
        for child in ast.iter_child_nodes(node):
            yield from _parts(child)
    elif isinstance(node, ast.expr):
        yield node


def _callee(call: ast.Call) -> str:
    return call.func.id if isinstance(call.func, ast.Name) else getattr(call.func, "attr", "")


def _use(fates: _Fates, value: ast.AST | None, uses: set[int]) -> None:
    """The value's own parts share its `uses`, and what they are computed from is read."""
    for part in _parts(value) if value else ():
        names = [node.id for node in ast.walk(part) if isinstance(node, ast.Name)]
        for name in names:
            pairs = itertools.product(fates.get(name, {0}), uses if isinstance(part, ast.Name) else {_READ})
            fates[name] = {later | now for later, now in pairs}
