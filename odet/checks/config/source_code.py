"""Read the source of the user's classes, for faults that running them would not show."""

import ast
import inspect
import re
from collections.abc import Iterator
from textwrap import dedent

from odet.checks.context import Context
from odet.config.components import is_frameworks, role_class, user_classes_in
from odet.config.sections import Section
from odet.diagnostics.findings import Finding, near_names
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import place, user_classes_of

_COLLECTIVE = re.compile(
    r"(^|\.)(all_reduce\w*|all_gather\w*|allreduce_\w+|barrier|reduce_mean|sync_random_seed"
    r"|broadcast_object_list|gather_object|dist\w*\.(broadcast|reduce|gather|scatter))$"
)
_RANK_TEST = re.compile(r"\b((local_|get_)?rank(\(\))? (==|!=|>) 0|is_main\w*|is_master)\b")

_NEARLY_THE_SAME = 0.92

# No list, set, logger or plot has a method of these names.
_COPYING_METHODS = {
    *("mul", "div", "lerp", "addcmul", "addcdiv", "sigmoid", "astype"),
    *("clip", "clamp", "clamp_min", "clamp_max", "nan_to_num"),
    *("masked_fill", "index_fill", "index_add", "index_copy", "scatter_add"),
}


@register_check(
    stage="config",
    codes={
        "lone-collective": Code(
            "Your code calls `all_reduce`, `barrier` or the like on some ranks only, so those "
            "ranks hang. This is an error on several devices, a warning on one, and a note if the "
            "number of devices is not stated.",
            example="`dist.all_reduce(total)` in a method with `@master_only`.",
            fix="Make the call on every rank, and restrict only the output to rank 0.",
        )
    },
    rehearsal_only=True,
)
def check_collectives(context: Context) -> Iterator[Finding]:
    severity, devices = context.on_several_devices()
    for name, file, tree in _user_sources(context.config):
        for call in _lone_collectives(tree):
            yield Finding(
                "lone-collective",
                severity,
                place(file, call.lineno),
                f"{name} calls {ast.unparse(call.func)} on some ranks only, so they would wait "
                f"for the others forever. {devices}",
                "Make the call on every rank, and restrict only the output to rank 0.",
            )


def _lone_collectives(tree: ast.AST) -> Iterator[ast.Call]:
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
        for paths in _paths_by_rank(method):
            one, other = (list(calls_in(path)) for path in paths)
            if not (one and other):
                yield from (one + other)[:1]


def _paths_by_rank(method: ast.FunctionDef) -> Iterator[tuple[list[ast.stmt], list[ast.stmt]]]:
    """For each branch on the rank, the statements that the two groups of ranks run."""
    if any(ast.unparse(one).endswith("master_only") for one in method.decorator_list):
        yield method.body, []
    blocks = (getattr(node, "body", None) for node in ast.walk(method))
    for block in (block for block in blocks if isinstance(block, list)):
        branches = [one for one in block if isinstance(one, ast.If) and _tests_rank(one.test)]
        # Branches with different conditions may together give every rank the same call.
        are_alike = len({ast.unparse(branch.test) for branch in branches}) == 1
        for branch in branches:
            if isinstance(branch.body[-1], ast.Return):
                yield branch.body, branch.orelse + block[block.index(branch) + 1 :]
            elif are_alike:
                yield branch.body, branch.orelse


def _tests_rank(test: ast.expr) -> bool:
    return bool(_RANK_TEST.search(ast.unparse(test)))


@register_check(
    stage="config",
    codes={
        "lost-result": Code(
            "Your code calls `clamp`, `mul`, `astype` or the like, which return a new array, and "
            "throws the result away.",
            example="`boxes.clamp(min=0)` as a statement of its own.",
            fix="Assign the result, or use the in-place form, here `clamp_`.",
        )
    },
    rehearsal_only=True,
)
def check_results_are_used(context: Context) -> Iterator[Finding]:
    for name, file, tree in _user_sources(context.config):
        for call in _lost_results(tree):
            yield Finding(
                "lost-result",
                "warning",
                place(file, call.lineno),
                f"In {name}, {ast.unparse(call)} makes a new array, which is thrown away.",
                "Assign the result, or use the form that works in place, such as mul_().",
            )


def _lost_results(tree: ast.AST) -> Iterator[ast.Call]:
    for statement in (node for node in ast.walk(tree) if isinstance(node, ast.Expr)):
        call = statement.value
        # In `a.mul(2).add_(1)`, the in-place call changes only the copy.
        while _method(call).endswith("_"):
            call = call.func.value  # type: ignore[attr-defined]
        if isinstance(call, ast.Call) and _copies(call):
            yield call


def _copies(call: ast.Call) -> bool:
    keywords = {keyword.arg for keyword in call.keywords}
    owner = ast.unparse(call.func).rpartition(".")[0]
    if "out" in keywords or len(call.args) > 3 or owner in ("self", "super()"):
        return False
    return _method(call) in _COPYING_METHODS or (
        _method(call) in ("add", "sub") and "alpha" in keywords
    )


def _method(node: ast.expr) -> str:
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""


@register_check(
    stage="config",
    codes={
        "misnamed-method": Code(
            "A method of your class is spelt almost like one that it inherits, and nothing calls "
            "it.",
            example="`load_annotation` in a dataset, or `init_weight` in a head.",
            fix="Give it the inherited method's exact name.",
        )
    },
    rehearsal_only=True,
)
def check_methods_override(context: Context) -> Iterator[Finding]:
    classes = user_classes_in(context.config)
    trees = [tree for _, _, tree in _user_sources(context.config)]
    used = {getattr(node, "attr", None) for tree in trees for node in ast.walk(tree)}
    # A hook's methods have their own check, which knows the stages.
    for cls in (one for one in classes if not issubclass(one, role_class("hook"))):
        own = {name for base in user_classes_of(cls) for name in vars(base)}
        stock = (base for base in cls.__mro__ if is_frameworks(base))
        inherited = {name for base in stock for name, one in vars(base).items() if callable(one)}
        for name, method in vars(cls).items():
            is_idle = inspect.isfunction(method) and name not in inherited and name not in used
            if is_idle and (near := near_names(name, inherited - own, _NEARLY_THE_SAME)):
                code = inspect.unwrap(method).__code__
                yield Finding(
                    "misnamed-method",
                    "warning",
                    place(code.co_filename, code.co_firstlineno),
                    f"{cls.__name__}.{name} overrides nothing, so the inherited {near[0]} runs.",
                    f"Rename it to {near[0]}.",
                )


def _user_sources(root: Section) -> Iterator[tuple[str, str, ast.AST]]:
    """The name, file and syntax tree of each class of the user's that the config names."""
    for cls in user_classes_in(root):
        try:
            lines, first = inspect.getsourcelines(cls)
            tree = ast.parse(dedent("".join(lines)))
        except (OSError, TypeError, SyntaxError):  # Its source is gone, or does not parse alone.
            continue
        yield cls.__name__, inspect.getfile(cls), ast.increment_lineno(tree, first - 1)
