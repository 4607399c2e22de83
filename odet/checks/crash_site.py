"""Find the component of a config in which a crash happened, and the settings that it involves."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from odet.config.differences import setting_text
from odet.config.keys import keys
from odet.config.sections import Section, is_within
from odet.diagnostics.statements import Statement, describe_value
from odet.diagnostics.tracebacks import describe, first_cause, statements_of
from odet.diagnostics.user_code import is_user_code, is_user_file

_HOLDERS_OF_COMPONENTS = (
    *("model", "data.train", "data.val", "custom_hooks", "log_config"),
    *("optimizer", "optimizer_config", "runner"),
    *("train_dataloader", "val_dataloader", "val_evaluator", "default_hooks"),
    *("optim_wrapper", "param_scheduler"),
)
_MOST_OPERANDS = 5
_LEAST_TELLING_NUMBER = 5  # Smaller ones are in most messages by chance.


@dataclass(frozen=True)
class CrashSite:
    statement: Statement | None
    """The innermost in the user's code or the framework's. Those below it only refuse its call."""
    component: Section | None
    layer: str
    """The path from the component to the layer that was running."""
    settings: list[str]
    """The component's settings whose names or numbers occur in the statement or the message."""
    words: frozenset[str]
    """Those of the statement and the message, and the classes whose methods were running."""

    @classmethod
    def of(cls, error: BaseException, root: Section) -> Self:
        statements = statements_of(error)
        known = [one for one in statements if _is_of_experiment(one)]
        statement = known[-1] if known else None
        component, layer = _innermost_component(statements, root)
        message = describe(first_cause(error))
        words = set(re.findall(r"\w+", message))
        if statement and statement.is_a_requirement:  # A call passes on settings that are sound.
            words |= statement.words
        values = component.values if component else {}
        settings = [
            name for name in values if name != "type" and _occurs(name, values[name], words)
        ]
        classes = (type(one.frame.f_locals.get("self")).__name__ for one in known)
        return cls(
            statement,
            component,
            layer,
            settings,
            frozenset((*words, *classes, *(statement.words if statement else ()))),
        )

    @property
    def is_in_users_code(self) -> bool:
        return self.statement is not None and is_user_file(self.statement.frame.f_code.co_filename)

    @property
    def users_classes(self) -> frozenset[str]:
        """The class whose method holds the statement, if that is the user's."""
        names = self.statement.frame.f_locals if self.statement and self.is_in_users_code else {}
        return frozenset([type(names["self"]).__name__] if "self" in names else [])

    @property
    def key(self) -> str | None:
        if self.component is None:
            return None
        is_one = len(self.settings) == 1
        return self.component.key_of(self.settings[0]) if is_one else self.component.key

    def lines(self) -> Iterator[str]:
        read = self.statement.operands() if self.statement else []
        operands = [one for one in read if not _says_nothing(one.value)][:_MOST_OPERANDS]
        if self.statement and operands:
            values = "; ".join(f"`{one.text}` is {describe_value(one.value)}" for one in operands)
            yield f"In {self.statement.frame.f_code.co_qualname}, {values}."
        part = self.component
        is_news = part and (self.layer or ("." in part.key and not self.is_in_users_code))
        if part and (self.settings or is_news):
            layer = f", at its layer {self.layer}" if self.layer else ""
            settings = ", ".join(setting_text(name, part.values[name]) for name in self.settings)
            yield f"It happened in {part.key} ({_type_name(part)}){layer}." + (
                f" Its settings have {settings}." if settings else ""
            )


def _says_nothing(value: Any) -> bool:
    """A sample, some settings or the runner, which most statements read."""
    return isinstance(value, dict) or hasattr(type(value), "call_hook")


def _is_of_experiment(statement: Statement) -> bool:
    file = statement.frame.f_code.co_filename
    return statement.package in ("mmdet", "mmcv", "mmengine") or is_user_file(file)


def _occurs(name: str, value: Any, words: set[str]) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    numbers = (item for item in items if type(item) is int and item >= _LEAST_TELLING_NUMBER)
    is_section = any(isinstance(item, dict) for item in items)
    return not is_section and (name in words or any(str(number) in words for number in numbers))


def _innermost_component(statements: list[Statement], root: Section) -> tuple[Section | None, str]:
    """Follow the objects whose methods or constructors were running, from the outermost in."""
    holders = (one for one in _HOLDERS_OF_COMPONENTS if one.partition(".")[0] in keys().top_level)
    sections = [one for holder in holders for one in root.walk(holder)]
    current, layer_key, keys_of_layers = None, "", dict[int, str]()
    called_key = None
    for statement in statements:
        names = statement.frame.f_locals
        if (running := names.get("self", names.get("obj_cls"))) is None:
            continue
        name = running.__name__ if isinstance(running, type) else type(running).__name__
        alike = [one for one in sections if _type_name(one) == name]
        # What calls a transform for a rehearsal knows which of several alike it is.
        if statement.package == "odet":
            called_key = getattr(running, "__dict__", {}).get("config_key", called_key)
        if any(one.key == "model" for one in alike) and "_modules" in vars(running):
            keys_of_layers = {id(one): key for key, one in running.named_modules(prefix="model")}
        layer_key = keys_of_layers.get(id(running), layer_key)
        choices = (
            [one for one in alike if one.key == keys_of_layers.get(id(running), called_key)],
            [one for one in alike if current and is_within(one.key, current.key)],
            alike[:1] if is_user_code(running) or _are_datasets(alike) else alike,
        )
        current = next((choice[0] for choice in choices if len(choice) == 1), current)
    is_inside = current is not None and layer_key.startswith(f"{current.key}.")
    return current, layer_key.removeprefix(f"{current.key}.") if current and is_inside else ""


def _are_datasets(sections: list[Section]) -> bool:
    """The splits mostly share a class, and the training split is built first."""
    return all("pipeline" in section.values for section in sections)


def _type_name(section: Section) -> str:
    kind = section.get("type", "")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]
