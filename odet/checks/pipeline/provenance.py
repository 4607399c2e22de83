"""Know which transform made or last changed each key of a sample, and which key has failed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from odet.checks.pipeline.samples import SampleView
from odet.diagnostics.findings import some_of
from odet.diagnostics.statements import Operand, describe_value
from odet.diagnostics.tracebacks import first_cause, statements_of
from odet.diagnostics.user_code import is_user_file
from odet.framework import framework
from odet.virtual_gpu.placement import tensors_in

_MOST_VALUES_READ = 50_000
_MOST_KEYS_NAMED = 3


@dataclass(frozen=True)
class Summary:
    """A value's type, shape and range. An array and the tensor made of it have the same."""

    kind: str
    shape: tuple[int, ...] | None = None
    range: tuple[float, float] | None = None

    def __str__(self) -> str:
        shape = "" if self.shape is None else f" of shape {self.shape}"
        extent = f", from {self.range[0]:.4g} to {self.range[1]:.4g}" if self.range else ""
        return f"{self.kind}{shape}{extent}"

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.range or [0]))


def summarise(sample: Mapping[str, Any], key: str) -> Summary:
    value = framework().unwrap(sample[key])
    if key == "img" and not isinstance(value, list):
        value = value if (pixels := SampleView.of({key: value}).pixels) is None else pixels
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if not isinstance(value, np.ndarray):
        return Summary(describe_value(value).partition(" of ")[0])
    step = max(int((value.size / _MOST_VALUES_READ) ** 0.5), 1)
    some = value[::step, ::step] if value.ndim > 1 else value
    has_range = some.size > 0 and value.dtype.kind in "biuf"
    extent = (float(some.min()), float(some.max())) if has_range else None
    return Summary(str(value.dtype), value.shape, extent)


@dataclass(frozen=True)
class _History:
    now: Summary | None
    """None once it has been removed."""
    made_by: str
    changed_by: str
    retyped: str = ""
    """The last change of its type, as a sentence."""


class Provenance:
    """The history of each key of one sample. A transform is named as in `Resize, at KEY`."""

    def __init__(self) -> None:
        self._keys: dict[str, _History] = {}
        self._last_output: Any = None
        self.last_transform = ""

    def note_input(self, sample: Any, enclosing_transform: str | None) -> None:
        if sample is not self._last_output:
            self.note_output(sample, enclosing_transform or "the dataset")

    def note_output(self, sample: Any, transform: str) -> None:
        self._last_output, self.last_transform = sample, transform
        if not isinstance(sample, dict):
            return
        for key, old in self._keys.items():
            if old.now and key not in sample:
                self._keys[key] = replace(old, now=None, changed_by=transform)
        for key in sample:
            now, old = summarise(sample, key), self._keys.get(key, _History(None, "", ""))
            if old.now is None:
                self._keys[key] = _History(now, transform, transform)
            elif now != old.now:
                is_array = now.shape is not None or old.now.shape is not None
                is_retyped = now.kind != old.now.kind and (is_array or now.kind.startswith("a"))
                retyped = (
                    f" It was {old.now.kind} until {transform}." if is_retyped else old.retyped
                )
                self._keys[key] = replace(old, now=now, changed_by=transform, retyped=retyped)

    def summary_of(self, key: str) -> Summary | None:
        return self._keys[key].now if key in self._keys else None

    def explain(self, key: str) -> str:
        if (history := self._keys.get(key)) is None:
            return f"No earlier step of the pipeline makes {key!r}."
        if history.now is None:
            return f"{key!r} was removed by {history.changed_by}."
        is_said = history.changed_by == history.made_by or history.changed_by in history.retyped
        changed = "" if is_said else f" It was last changed by {history.changed_by}."
        return f"{key!r} is {history.now}, made by {history.made_by}.{history.retyped}{changed}"

    def explain_crash(self, error: BaseException, sample: Any) -> list[str]:
        """For a crash in a transform that was given `sample`."""
        if not isinstance(sample, dict):
            return [f"It got {describe_value(sample)}, not a dict, from {self.last_transform}."]
        if missing := _missing_key(error, sample):
            return [self.explain(missing)]

        def keys_of(operand: Operand) -> list[str]:
            if operand.key is not None and operand.key in sample:
                return [operand.key]
            is_plain = operand.value is None or isinstance(operand.value, str | int | float)
            return [key for key in sample if sample[key] is operand.value and not is_plain]

        return [self.explain(key) for key in _failing_keys(error, keys_of) if key in self._keys]


def _missing_key(error: BaseException, sample: dict[str, Any]) -> str | None:
    """The key that a failing statement looked for in the sample."""
    cause, innermost = first_cause(error), statements_of(error)[-1]
    key = cause.args[0] if isinstance(cause, KeyError) and cause.args else None
    reads_sample = any(operand.value is sample for operand in innermost.operands())
    return key if isinstance(key, str) and reads_sample and key not in sample else None


def _failing_keys(error: BaseException, keys_of: Callable[[Operand], Iterable[str]]) -> list[str]:
    """The keys behind the operands of the failing statement, or of the libraries' below it."""
    for statement in reversed(statements_of(error)):
        keys = dict.fromkeys(key for operand in statement.operands() for key in keys_of(operand))
        if keys:
            return list(keys) if len(keys) <= _MOST_KEYS_NAMED else []
        if statement.package == "mmdet" or is_user_file(statement.frame.f_code.co_filename):
            break
    return []


def explain_collation(samples: list[Any], provenance: Provenance) -> Iterator[str]:
    """Name each key whose values cannot be put into one batch."""
    if not all(isinstance(sample, dict) for sample in samples):
        return
    for key in dict.fromkeys(key for sample in samples for key in sample):
        if not all(key in sample for sample in samples):
            yield f"Only some samples have {key!r}."
            continue
        try:
            framework().collate([{key: sample[key]} for sample in samples])
        except Exception:  # This is the crash that is being explained.
            forms = dict.fromkeys(replace(summarise(one, key), range=None) for one in samples)
            yield f"The values of {key!r} cannot be batched: {some_of(forms, 2, ' and ')}."
            yield provenance.explain(key)


class BatchTracer(TorchFunctionMode):
    """Follows the values of a batch through a model, as far as they pass no layer's weights."""

    def __init__(self) -> None:
        super().__init__()
        self._batch: dict[str, Any] = {}
        self._keys_of_tensors: Any = WeakIdKeyDictionary()

    def note_batch(self, batch: Mapping[str, Any]) -> None:
        self._batch = dict(batch)
        for key, value in batch.items():
            for tensor in tensors_in([value]):
                self._keys_of_tensors[tensor] = frozenset([key])

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        # An index only chooses values, and `new_zeros` and its like take none.
        sources = {"__getitem__": args[:1], "__setitem__": args[::2]}.get(name, args)
        tensors = [] if name.startswith("new_") or name.endswith("_like") else tensors_in(sources)
        keys = frozenset().union(*(self._keys_of_tensors.get(one, ()) for one in tensors))
        if keys and not any(isinstance(one, torch.nn.Parameter) for one in tensors):
            for tensor in tensors_in([args[0] if name == "__setitem__" else result]):
                self._keys_of_tensors[tensor] = keys
        return result

    def explain_crash(self, error: BaseException, provenance: Provenance) -> Iterator[str]:
        given = (one.value for one in statements_of(error)[-1].operands())
        passes_batch = any(type(one) is dict and one.keys() <= self._batch.keys() for one in given)
        if isinstance(cause := first_cause(error), TypeError) and "argument" in str(cause):
            if passes_batch:
                yield f"The batch has {', '.join(self._batch)}, from {provenance.last_transform}."
            return  # A call that does not fit its function is no value's fault.
        for key in _failing_keys(error, self._keys_of):
            yield f"The failing value comes from the batch's {key!r}. {provenance.explain(key)}"

    def _keys_of(self, operand: Operand) -> Iterator[str]:
        for tensor in tensors_in([operand.value]):
            yield from sorted(self._keys_of_tensors.get(tensor, ()))
        if not isinstance(operand.value, bool | int | float | str | None):
            for key, value in self._batch.items():
                if any(part is operand.value for part in _parts(value)):
                    yield key


def _parts(value: Any) -> Iterator[Any]:
    """A batch's value and its items, such as each image's masks and metadata."""
    yield value
    for item in value if isinstance(value, list) else ():
        yield from _parts(item)
