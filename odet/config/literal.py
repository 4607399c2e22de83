"""Read a saved config's values without running it."""

import ast
from typing import Any


def literal_config(text: str) -> dict[str, Any]:
    """What is no literal stays as its source. Text that is not Python gives nothing."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return {}
    assignments = (one for one in statements if isinstance(one, ast.Assign))
    return {ast.unparse(one.targets[0]): _value(one.value) for one in assignments}


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(key and _value(key)): _value(value) for key, value in pairs}
    if isinstance(node, ast.List | ast.Tuple):
        return (list if isinstance(node, ast.List) else tuple)(map(_value, node.elts))
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError):
        return ast.unparse(node)
