"""Finds the code that may change a tensor in place which a node keeps for backward, so that its tape must copy."""

import ast


def may_change_kept(definition: ast.FunctionDef) -> bool:
    """As a residual sum into one of its terms does."""
    nodes = list(ast.walk(definition))
    for node in nodes:
        match node:
            case ast.AugAssign(value=ast.Constant() | ast.Tuple() | ast.List()):
                pass
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Div()) if _is_just_selected(name, node, nodes):
                pass
            case ast.AugAssign(target=ast.Name()) | ast.Attribute(attr="add_"):
                return True
    return False


def _is_just_selected(name: str, change: ast.AugAssign, nodes: list[ast.AST]) -> bool:
    """Whether the variable comes from topk or gather and has only been summed, as a router's weights have.

    No tape records those calls, so no node has seen it.
    """
    harmless: set[ast.AST] = {change.target}
    mentions: list[ast.Name | ast.arg] = []
    for node in nodes:
        match node:
            case ast.For() | ast.While():
                return False
            case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute(attr="topk" | "gather"))):
                harmless.update(ast.walk(target))
            case ast.Attribute(attr="sum"):
                harmless.add(node.value)
            case ast.Name(id=found) | ast.arg(arg=found) if found == name:
                mentions.append(node)
    return all(each in harmless for each in mentions if each.lineno <= (change.end_lineno or change.lineno))
