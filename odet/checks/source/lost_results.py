"""Statements that seem to change an array, but only compute a new one."""

import ast
from collections.abc import Iterator

# No list, set, logger or plot has a method of these names.
_MAKE_A_COPY = {
    *("mul", "div", "lerp", "addcmul", "addcdiv", "sigmoid", "astype"),
    *("clip", "clamp", "clamp_min", "clamp_max", "nan_to_num"),
    *("masked_fill", "index_fill", "index_add", "index_copy", "scatter_add"),
}


def lost_results(tree: ast.AST) -> Iterator[ast.Call]:
    for statement in (node for node in ast.walk(tree) if isinstance(node, ast.Expr)):
        call = statement.value
        # What is done in place to a copy is lost with it.
        while _method(call).endswith("_"):
            call = call.func.value  # type: ignore[attr-defined]
        if isinstance(call, ast.Call) and _copies(call):
            yield call


def _copies(call: ast.Call) -> bool:
    keywords = {keyword.arg for keyword in call.keywords}
    owner = ast.unparse(call.func).rpartition(".")[0]
    if "out" in keywords or len(call.args) > 3 or owner in ("self", "super()"):
        return False
    return _method(call) in _MAKE_A_COPY or (
        _method(call) in ("add", "sub") and "alpha" in keywords
    )


def _method(node: ast.expr) -> str:
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
