"""Try the model on the hardest batches, and record the losses and gradients of every real step."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from odet.checks.context import Context
from odet.checks.model.measures import Measures, measured
from odet.checks.model.steps import Step, graph_of, recorded
from odet.checks.pipeline.hard_images import HardImage
from odet.checks.pipeline.samples import SampleView
from odet.checks.records import ModelRecord, Monitors
from odet.config.sections import Section
from odet.config.settings import batch_size
from odet.config.splits import outermost
from odet.data.built_datasets import Datasets, Draws, lend_pipelines
from odet.diagnostics.findings import OdetError, some_of
from odet.diagnostics.tracebacks import describe
from odet.diagnostics.user_code import has_user_code, user_parts
from odet.engine.hooks import EngineHook
from odet.engine.model import image_names
from odet.engine.nan_guard import Snapshot, has_loss_scaler, is_finite, with_non_finite_gradients
from odet.framework import framework
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.in_place import is_in_place_fault, locate_in_place_faults
from odet.seeding import seed_host

Likelihood = Literal["never", "possible", "certain"]
"""Of the real run meeting a kind of batch."""

_BATCHES_FOR_CLASSES = 4
_BATCHES_FOR_FLAT_TERMS = 4
_LARGEST_BATCH = 16
_BATCH_FOR_STOCK_MODELS = 3
_MOST_PIXELS = 500_000  # All the batches fit at the usual size. A retry's larger ones do not.


@dataclass(frozen=True)
class Probe:
    batch: Any
    label: str
    likelihood: Likelihood = "certain"
    draws: Draws | None = None


class HardBatches:
    """Makes batches of the real training split's hard images, through the shrunk pipelines."""

    def __init__(self, context: Context, root: Section, small: Datasets, most: int) -> None:
        """`root` is the shrunk config, `small` its datasets, and `most` its largest batch size."""
        self._context, self._dataset = context, context.datasets.train
        self._picks = context.pipelines.picks
        self._real_size = batch_size(context.config)
        self._size = min(self._real_size, most)
        lend_pipelines(outermost(root, "train"), small.train, self._dataset)

    def probes(self, *, is_thorough: bool) -> Iterator[Probe]:
        """If `is_thorough`, each extreme image gets its own batch, and so does having no box."""
        samples: list[Any] = []
        pixels, groups = 0, self._groups(is_thorough)
        for number, group in enumerate(groups):
            if samples and pixels > _MOST_PIXELS:
                self._context.not_tested(f"the model on {len(groups) - number} more hard batches")
                break
            drawn = self._draw(group)
            pixels += sum(SampleView.of(sample).pixel_count for sample in drawn)
            if any(map(_has_boxes, drawn)):
                samples = drawn
                reasons = some_of(dict.fromkeys(pick.reason for pick in group), separator="; ")
                draws = Draws("train", tuple((one.index, seed) for seed, one in enumerate(group)))
                label = f"a batch of hard images ({reasons})"
                yield Probe(framework().collate(drawn), label, draws=draws)
        if samples and is_thorough:
            yield from self._probes_without_boxes(samples[0])

    def _probes_without_boxes(self, sample: Any) -> Iterator[Probe]:
        trials = self._context.pipelines
        drawn = self._draw([pick for pick in self._picks if not pick.has_boxes][:1])
        empty = (
            drawn[0] if drawn and not _has_boxes(drawn[0]) else framework().without_boxes(sample)
        )
        likelihood: Likelihood = "possible" if trials.may_give_empty_samples else "never"
        if trials.gives_empty_samples:
            likelihood = "certain"
        if self._real_size > 1:
            mixed = [empty, *[sample] * max(self._size - 1, 1)]
            yield Probe(framework().collate(mixed), "an image with no boxes", likelihood)
        # In a larger batch, it is too rare for every image to lack boxes.
        likelihood = likelihood if self._real_size <= 2 else "never"
        yield Probe(framework().collate([empty] * self._size), "a batch with no boxes", likelihood)

    def _groups(self, is_thorough: bool) -> list[list[HardImage]]:
        extremes = [pick for pick in self._picks if pick.is_extreme]
        if not is_thorough:
            size = max(self._size, min(self._real_size, _BATCH_FOR_STOCK_MODELS))
            return _chunks(extremes, size)[:2]
        for_classes = _chunks([pick for pick in self._picks if not pick.is_extreme], self._size)
        full_batches = _chunks(self._picks, min(self._real_size, _LARGEST_BATCH))
        alone = [[pick] * self._size for pick in extremes]
        return alone + for_classes[:_BATCHES_FOR_CLASSES] + full_batches[:1]

    def _draw(self, picks: list[HardImage]) -> list[Any]:
        samples = []
        for seed, pick in enumerate(picks):
            seed_host(seed)
            try:
                samples.append(self._dataset[pick.index])
            except Exception as error:  # Pipelines are judged at their real size, not shrunk.
                cause = describe(error).splitlines()[0]
                self._context.not_tested(
                    f"the model on a hard image ({pick.reason}): the shrunk pipeline gave {cause}"
                )
                return []
        return samples


def _has_boxes(sample: Any) -> bool:
    return len(SampleView.of(sample).corners) > 0


def _chunks(picks: list[HardImage], size: int) -> list[list[HardImage]]:
    """The last chunk is filled up from the start of the list."""
    return [(picks * (size + 1))[at : at + size] for at in range(0, len(picks), size)]


def _user_code_sees_boxes(model: Any) -> bool:
    """A backbone or neck sees only images, and has a check of its own for their sizes."""
    extractors = (part for name, part in model.named_children() if name in ("backbone", "neck"))
    inside = {id(part) for extractor in extractors for part in user_parts(extractor)}
    return any(id(part) not in inside for part in user_parts(model))


def _costly_parameters(model: Any) -> set[int]:
    """The ids of a stock backbone's, and of each weight beside which another stays in the pass."""
    backbone: Any = getattr(model, "backbone", None)
    is_stock = isinstance(backbone, torch.nn.Module) and not has_user_code(backbone)
    costly = list(backbone.parameters()) if is_stock else []
    for module in model.modules():
        own = [one for one in module.parameters(recurse=False) if one.requires_grad]
        if any(one.dim() <= 1 for one in own):
            costly += [one for one in own if one.dim() > 1]
    return set(map(id, costly))


class ModelRecorder(EngineHook):
    """Runs the probes inside the first step, once hooks have given the model all it expects."""

    def __init__(
        self,
        runner: Any,
        batches: HardBatches | None,
        monitors: Monitors,
        collector: FindingCollector,
        *,
        before_first_step: Callable[[], None],
    ) -> None:
        self._runner, self._model = runner, runner.detector
        self._batches, self._monitors, self._collector = batches, monitors, collector
        self._before_first_step = before_first_step
        self._has_user_code = has_user_code(self._model)
        trainable = (name for name, p in self._model.named_parameters() if p.requires_grad)
        self._record = ModelRecord(frozenset(trainable), Measures())
        self._costly_parameters = _costly_parameters(self._model)
        self._recording = ExitStack()

    def before_real_step(self, runner: Any) -> None:
        self._recording.close()
        if not self._record.steps:
            self._before_first_step()
            batches, is_thorough = self._batches, _user_code_sees_boxes(self._model)
            for probe in batches.probes(is_thorough=is_thorough) if batches else ():
                self._try(probe)
        self._record.steps.append(step := Step(f"step {runner.iter + 1:,}"))
        self._recording.enter_context(recorded(self._model, step))

    def after_train_iter(self, runner: Any) -> None:
        self._recording.close()

    def finish(self) -> ModelRecord:
        self._recording.close()
        if self._record.has_crashed:  # By themselves, those without boxes show idle layers.
            self._record.probes = [step for step in self._record.probes if step.has_boxes]
        for step in self._record.steps:
            step.is_possible = not self._had_nothing_to_learn(step)
            if self._collector.has_errors and len(step.gradients) < len(set(step.leaves)):
                step.gradients.clear()  # Its backward pass broke off.
        return self._record

    def _had_nothing_to_learn(self, step: Step) -> bool:
        """Shrinking can cause that. A loss term of the user's, though, may be 0 by design."""
        has_zero = any(term.value == 0 for name, term in step.terms.items() if "loss" in name)
        return not step.has_boxes or (has_zero and not self._has_user_code)

    def _try(self, probe: Probe) -> None:
        step, snapshot = Step(probe.label, probe.likelihood == "certain"), Snapshot(self._model)
        snapshot.take()
        try:
            self._forward_and_backward(
                self._runner.wrapped_model.unpack(deepcopy(probe.batch)), step
            )
            require_finite(self._runner, {name: term.value for name, term in step.terms.items()})
        except Exception as error:
            self._report(error, probe)
        else:
            self._record.probes.append(step)
        finally:
            self._model.zero_grad()
            snapshot.restore()

    def _forward_and_backward(self, batch: dict[str, Any], step: Step) -> None:
        parts = framework().batch_parts(batch)
        if torch.is_tensor(images := parts.get("img")):
            self._record.image_shape = tuple(images.shape[-3:])
        # On one shrunk batch, a sound term may have no gradient by chance. So it gets a few more.
        tried = [one for one in self._record.probes if one.flat is not None]
        is_open = len(tried) < _BATCHES_FOR_FLAT_TERMS and all(one.flat for one in tried)
        tries_each_term = self._has_user_code and is_open and step.is_possible
        first_only = measured(self._model, batch, self._record.measures)
        with recorded(self._model, step, tries_each_term=tries_each_term):
            measuring = nullcontext() if self._record.probes else first_only
            with self._monitors.around_probe(parts), measuring:
                loss = self._runner.loss_of(batch)
            if self._record.probes:
                self._short_backward(loss, step)
            else:
                loss.backward()

    def _short_backward(self, loss: torch.Tensor, step: Step) -> None:
        """Leave out the gradients of weight matrices and of a stock backbone, which cost most.

        One whole pass has tried them. A NaN or a crash on the way still reaches some bias or scale.
        """
        nodes = list(graph_of([loss.grad_fn]))
        leaves = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
        wanted = [leaf for key, leaf in leaves.items() if key not in self._costly_parameters]
        # Gradient checkpointing refuses a pass that has `inputs`.
        is_recomputed = any("CheckpointFunction" in node.name() for node in nodes)
        loss.backward(inputs=wanted if wanted and not is_recomputed else None)
        step.gradients |= Counter(n for n, p in self._model.named_parameters() if id(p) in leaves)

    def _report(self, error: Exception, probe: Probe) -> None:
        if probe.likelihood == "certain":
            self._record.has_crashed = True
            if is_in_place_fault(error) and not self._collector.has_seen(error):
                batch = self._runner.wrapped_model.unpack(deepcopy(probe.batch))
                self._collector.add(locate_in_place_faults(partial(self._runner.loss_of, batch)))
            images = some_of(dict.fromkeys(image_names(probe.batch)))
            self._collector.add_crash(error, f"With {probe.label}: {images}.", probe.draws)
        elif self._record.crash_without_boxes is None and not self._collector.has_seen(error):
            crash = self._collector.describe(error, f"With {probe.label}.")
            self._record.crash_without_boxes = crash
            self._record.may_meet_no_boxes = probe.likelihood == "possible"


def require_finite(runner: Any, terms: dict[str, float]) -> None:
    """After a backward pass."""
    if has_loss_scaler(runner):  # Random weights can overflow half precision.
        return
    model, losses = runner.detector, [name for name in terms if "loss" in name]
    broken = with_non_finite_gradients(model.parameters())
    names = [name for name, parameter in model.named_parameters() if id(parameter) in broken]
    losses = [name for name in losses if not is_finite(terms[name])]
    if losses or names:
        raise OdetError(
            f"Not finite: {', '.join(losses) or f'the gradients of {some_of(names[::-1])}'}.",
            code="non-finite-loss",
            where="model",
            remedy="Look for a division by zero, log(0), sqrt(0), or the mean of nothing.",
        )
