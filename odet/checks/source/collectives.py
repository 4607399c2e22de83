"""Collective calls that only some ranks make."""

import ast
import re
from collections.abc import Iterator

_COLLECTIVE = re.compile(
    r"(^|\.)(all_reduce\w*|all_gather\w*|allreduce_\w+|barrier|reduce_mean|sync_random_seed"
    r"|broadcast_object_list|gather_object|dist\w*\.(broadcast|reduce|gather|scatter))$"
)
_ASKS_RANK = re.compile(r"\b((local_|get_)?rank(\(\))? (==|!=|>) 0|is_main\w*|is_master)\b")


def lone_collectives(tree: ast.AST) -> Iterator[ast.Call]:
    methods = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}

    def calls_in(statements: list[ast.stmt], *, follows: bool = True) -> Iterator[ast.Call]:
        nodes = (node for statement in statements for node in ast.walk(statement))
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            name = ast.unparse(call.func)
            if _COLLECTIVE.search(name):
                yield call
            elif follows and (method := methods.get(name.removeprefix("self."))):
                yield from calls_in(method.body, follows=False)

    for method in methods.values():
        for ways in _forks(method):
            one, other = (list(calls_in(way)) for way in ways)
            if not (one and other):
                yield from (one + other)[:1]


def _forks(method: ast.FunctionDef) -> Iterator[tuple[list[ast.stmt], list[ast.stmt]]]:
    """The two ways that ranks may take, wherever they part."""
    if any(ast.unparse(one).endswith("master_only") for one in method.decorator_list):
        yield method.body, []
    blocks = (getattr(node, "body", None) for node in ast.walk(method))
    for block in (block for block in blocks if isinstance(block, list)):
        branches = [one for one in block if isinstance(one, ast.If) and _asks_rank(one.test)]
        # Under opposite conditions, ranks may make one call in turn.
        are_alike = len({ast.unparse(branch.test) for branch in branches}) == 1
        for branch in branches:
            if isinstance(branch.body[-1], ast.Return):
                yield branch.body, branch.orelse + block[block.index(branch) + 1 :]
            elif are_alike:
                yield branch.body, branch.orelse


def _asks_rank(test: ast.expr) -> bool:
    return bool(_ASKS_RANK.search(ast.unparse(test)))
