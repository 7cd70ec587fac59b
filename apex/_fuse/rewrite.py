"""Makes a copy of a Python function that tells a tape of everything that could see or disturb a pending value.

    y = f(x, k=1)        ->   y = tape.call(f, x, k=1)
    y = a + b            ->   y = tape.add(a, b)
    self.last = y        ->   self.last = tape.settle(y)
    d[k] = y             ->   d[k] = tape.item(y, d)
    x += y               ->   x += tape.settle(y)
    y = f(x)             ->   y = ...; tape.share(y)        where y is read again and also handed out

So the function's own control flow still runs at every call, and code that was not copied only ever meets real tensors.
The copy shares the original's globals and closure, and its file and line numbers.
"""

import ast
import copy
import dis
import functools
import linecache
import re
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from apex._fuse import escapes, in_place

_TAPE = "_apex_tape"
# Each could hand a pending value to other code, or change autocast or the handling of errors, without a call.
_OPAQUE = {
    "a `with` or `try` statement": (ast.With, ast.Try, getattr(ast, "TryStar", ast.Try)),
    "an inner function or class": (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
    "a generator, a `match` or a global assignment": (ast.Yield, ast.YieldFrom, ast.Match, ast.Global, ast.Nonlocal),
}
_FRAME_READERS = {"locals", "vars", "globals", "dir", "eval", "exec"}
_FILLERS = {"NOP", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN"}


class _Source(NamedTuple):
    """By each function's name and first line."""

    codes: dict[tuple[str, int], CodeType]
    definitions: dict[tuple[str, int], ast.FunctionDef]


# Weak, since a closure that is made at each step may hold that step's tensors.
_copies: weakref.WeakKeyDictionary[Any, tuple[CodeType, Callable[..., Any] | str]] = weakref.WeakKeyDictionary()


def rewritten(function: Any) -> Callable[..., Any] | str:
    """The copy, which takes the tape before the function's own arguments; or why there can be none."""
    if type(function) is not FunctionType:
        return "is no plain Python function"
    known = _copies.get(function)
    if known is None or known[0] is not function.__code__:  # a notebook's autoreload replaces it
        known = _copies[function] = (function.__code__, _copy_of(function))
    return known[1]


def _copy_of(function: FunctionType) -> Callable[..., Any] | str:
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    new_code = _rewritten_code(code, code.co_filename)
    if isinstance(new_code, str):
        return new_code
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in new_code.co_freevars)
    result = FunctionType(new_code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@functools.lru_cache(maxsize=4096)
def _rewritten_code(code: CodeType, filename: str) -> CodeType | str:
    linecache.checkcache(filename)
    source, place = _parse(filename, "".join(linecache.getlines(filename))), (code.co_name, code.co_firstlineno)
    definition, compiled = source.definitions.get(place), source.codes.get(place)
    # The file may have been edited since it was imported.
    if definition is None or compiled is None or _gist(code, definition) != _gist(compiled, definition):
        return "has no source code to read; define it in a file"
    if obstacle := _obstacle(definition):
        return f"has {obstacle}"
    return _compile(_Rewriter(code).definition(copy.deepcopy(definition)), code)


def _gist(code: CodeType, definition: ast.FunctionDef) -> list[Any]:
    """Its instructions, but for what depends on who compiled it: pytest rewrites asserts, a notebook compiles each
    statement alone, and Python calls a method otherwise if it knows the owner for an imported module."""
    asserts = (node for node in ast.walk(definition) if isinstance(node, ast.Assert))
    skipped = {None, *(line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1))}
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    gist: list[Any] = []
    for each in dis.get_instructions(code):
        if lines.get(each.offset) in skipped or each.opname in _FILLERS:
            continue
        if "_FAST" in each.opname:  # of which newer versions join neighbours
            gist += each.argval if isinstance(each.argval, tuple) else [each.argval]
        elif isinstance(each.argval, CodeType):
            gist.append(_gist(each.argval, definition))
        else:
            is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
            name = each.opname.replace("LOAD_METHOD", "LOAD_ATTR").replace("CALL_METHOD", "CALL_FUNCTION")
            value = sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else repr(each.argval)
            gist.append((name, lines.get(each.argval) if is_jump else value))
    return gist


@functools.lru_cache(maxsize=16)
def _parse(filename: str, text: str) -> _Source:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # importing the file has already given any
            tree, module = ast.parse(text), compile(text, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return _Source({}, {})
    definitions = {
        (node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])): node
        for node in _statements(tree)
        if isinstance(node, ast.FunctionDef)
    }
    return _Source({(code.co_name, code.co_firstlineno): code for code in inner_codes(module)}, definitions)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "handlers", "finalbody"):
        for child in getattr(node, field, ()):
            yield child
            yield from _statements(child)


def inner_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from inner_codes(constant)


def _obstacle(definition: ast.FunctionDef) -> str | None:
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        for description, kinds in _OPAQUE.items():
            if isinstance(node, kinds) and not _only_resets(node):
                return description
        name = str(getattr(node, "attr", None) or getattr(node, "id", ""))
        if name.startswith("__") and not name.endswith("__"):
            return f"the private name {name}"
        if isinstance(node, ast.Name) and name in _FRAME_READERS:
            return f"a use of {name}"
    return None


def _only_resets(node: ast.AST) -> bool:
    """Whether it is the `try` around a context variable's value. It handles no error, so one may surface later."""
    return (
        isinstance(node, ast.Try)
        and not node.handlers
        and all(re.fullmatch(r"\w+\.reset\(\w+\)", ast.unparse(statement)) for statement in node.finalbody)
    )


def _compile(definition: ast.FunctionDef, original: CodeType) -> CodeType:
    """Within an outer function, so that the original's free variables stay free."""
    module: Any = ast.parse(f"def outer({', '.join(original.co_freevars)}): pass")
    module.body[0].body = [definition]
    compiled = compile(ast.fix_missing_locations(module), original.co_filename, "exec", dont_inherit=True)
    return next(code for code in inner_codes(compiled) if code.co_name == definition.name)


def _on_tape(method: str, *args: ast.expr, keywords: Any = ()) -> ast.expr:
    function = ast.Attribute(ast.Name(_TAPE, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), list(keywords)), args[0])


def _stores_in_object(target: ast.expr) -> bool:
    return any(isinstance(node, (ast.Attribute, ast.Subscript)) for node in ast.walk(target))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType) -> None:
        self._first_argument = code.co_varnames[0] if code.co_argcount else ""

    def definition(self, node: ast.FunctionDef) -> ast.FunctionDef:
        self._shared = escapes.shared_variables(node)
        start = [*self._sharing(node), *([f"{_TAPE}.copies = True"] * in_place.may_change_kept(node))]
        body = self.generic_visit(ast.Module(node.body, []))
        node.body = _statements_at(node, start) + body.body  # type: ignore[attr-defined]
        node.args.posonlyargs.insert(0, ast.arg(_TAPE))
        # Under its own name, a call of a global of that name would find the definition in the outer function.
        node.name, node.decorator_list = f"{node.name}<fused>", []
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id == "super":  # which would take the tape for `self`
            node.args = node.args or [ast.Name(name, ast.Load()) for name in ("__class__", self._first_argument)]
            return node
        return _on_tape("call", node.func, *node.args, keywords=node.keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return _on_tape("add", node.left, node.right) if isinstance(node.op, ast.Add) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _on_tape("settle", node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        match node.targets:
            case [ast.Subscript(value=ast.Name(id=name))]:
                statements = self._assignment(node, False)
                node.value = _on_tape("item", node.value, ast.Name(name, ast.Load()))
                return statements
        return self._assignment(node, any(map(_stores_in_object, node.targets)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        return self._assignment(node, node.value is not None and _stores_in_object(node.target))

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        return self._assignment(node, True)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.expr:
        self.generic_visit(node)
        node.elt = _on_tape("settle", node.elt)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        by_identity = any(isinstance(operator, (ast.Is, ast.IsNot)) for operator in node.ops)
        if by_identity and not any(isinstance(operand, ast.Constant) for operand in operands):
            node.left, *node.comparators = (_on_tape("settle", operand) for operand in operands)
        return node

    def _assignment(self, node: Any, settles: bool) -> list[ast.stmt]:
        self.generic_visit(node)
        if settles:
            node.value = _on_tape("settle", node.value)
        return [node, *_statements_at(node, self._sharing(node))]

    def _sharing(self, node: ast.AST) -> list[str]:
        return [f"{_TAPE}.share({name})" for name in self._shared.get(node, ())]


def _statements_at(place: ast.stmt, lines: list[str]) -> list[ast.stmt]:
    return ast.increment_lineno(ast.parse("\n".join(lines)), place.lineno - 1).body
