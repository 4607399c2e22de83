"""Check the weights that a model starts from."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from odet.checks.context import Context
from odet.config.components import user_classes_in
from odet.config.keys import keys
from odet.config.load import make_config
from odet.config.sections import Section, flatten, is_within, plain
from odet.config.settings import runner_settings
from odet.diagnostics.findings import Finding, OdetError, did_you_mean, some_of
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import has_user_code
from odet.framework import Config, framework
from odet.seeding import seed_everything
from odet.storage.checkpoints import Checkpoint

_POOR_SHARE = 0.6

_WEIGHTS_SETTINGS = ("checkpoint", "pretrained", "load_from", "resume_from", "ckpt")
_FROZEN_SHARE = 0.2


@register_check(
    stage="weights",
    codes={
        "partial-weights": Code(
            "A checkpoint that the config names does not fill all the weights that it is for. This "
            "is a warning below 60%, and otherwise a note.",
            example="A whole detector's checkpoint as a backbone's `init_cfg`, with no `prefix`.",
            fix="Give the `prefix` of the file's names, or name weights that fit this model.",
        ),
        "partial-weights/none": Code(
            "A checkpoint that the config names fills no weight at all, so the run would start "
            "from random ones.",
            example="`load_from` names a file whose names all begin with `student.`.",
            fix="Give the `prefix` of the file's names, or name weights that fit this model.",
        ),
    },
)
def check_initial_weights(context: Context) -> Iterator[Finding]:
    """It compares values and not names, since a module may rename what it loads."""
    root, model = context.running_config, context.model
    if context.resumed_from is not None:
        return
    named = [("load_from", root.get("load_from"), model)]
    if not root.get("load_from"):  # It would have replaced them.
        named = list(_pretrained(root, model))
    carried = transfer.tensors if (transfer := context.runner.class_transfer) else ()
    for key, name, module in named:
        try:
            read = framework().read_initial_weights if key == "load_from" else Checkpoint.read
            stored = _tensors((saved := read(name)).content)
        except (OdetError, OSError) as error:  # Its own code knows the name, or it is not here.
            context.not_tested(f"what {key} loads: {error}")
            continue
        fingerprints = set(map(_fingerprint, stored.values()))
        # Constants, such as a fresh norm layer's, would match anything.
        sizes = {n: p.numel() for n, p in module.named_parameters() if p.dim() > 1}
        own = dict(module.named_parameters())
        absent = [n for n in sizes if n not in carried and _fingerprint(own[n]) not in fingerprints]
        if not absent:
            continue
        share = 1 - sum(sizes[n] for n in absent) / sum(sizes.values())
        layers = (n.removesuffix(".weight") for n in absent)
        then, now = len(saved.classes), len(getattr(module, "CLASSES", ()))
        is_for_others = 0 not in (then, now) and then != now and not carried
        is_poor = share < _POOR_SHARE or _lacks_backbone(absent, sizes)
        yield Finding(
            "partial-weights" if share else "partial-weights/none",
            "error" if not share else "warning" if is_poor else "note",
            key,
            f"{name} fills {share:.1%} of the weights, rounded. It leaves out {some_of(layers)}."
            + (
                f"\nIts heads have {then} classes, not {now}, so they start afresh." * is_for_others
            ),
            _remedy(stored, {n: own[n] for n in absent}, is_poor=share < _POOR_SHARE),
        )


@register_check(
    stage="weights",
    codes={
        "other-classes/carried-over": Code(
            "The weights in `load_from` have other classes, or another order. Each class that both "
            "have keeps what was learnt of it. This is a note.",
            example="A model of cats and dogs, fine-tuned on dogs, owls and cats.",
            fix="Nothing need change. A class is carried over only if its name is the same.",
        ),
        "other-classes/not-carried": Code(
            "The weights in `load_from` share some classes with this run, but odet found no rows "
            "that it could carry over. This is a note.",
            example="A head whose constructor accepts only one value of `num_classes`.",
            fix="Keep the checkpoint's list of classes, or expect them to be learnt anew.",
        ),
    },
)
def check_classes_carried_over(context: Context) -> Iterator[Finding]:
    if (transfer := context.runner.class_transfer) is None:
        return
    old, new, matches, renamed = transfer.old, transfer.new, transfer.matches, transfer.renamed
    if not transfer.tensors:
        cause = "They have no layer that lists the classes as this model's do."
        if transfer.obstacle:
            cause = f"To find its classes, the model is built with one more: {transfer.obstacle}"
        shared = some_of(new[label] for label in matches)
        yield Finding(
            "other-classes/not-carried",
            "note",
            "load_from",
            f"The weights know {shared}, but nothing was carried over by name.\n{cause}",
            f"Expect those classes to be learnt anew, or keep the weights' own: {some_of(old, 8)}.",
        )
        return
    taken = matches | renamed
    listings = {
        "Carried over by name": [new[label] for label in matches],
        "Taken to be renamed": [f"{old[label]} as {new[label]}" for label in renamed],
        "Starting afresh": [name for label, name in enumerate(new) if label not in taken],
        "Dropped": [name for label, name in enumerate(old) if label not in taken.values()],
        "In the layers": [*dict.fromkeys(name.rpartition(".")[0] for name in transfer.tensors)],
    }
    lines = (f"{title}: {some_of(items, 8)}." for title, items in listings.items() if items)
    message = "\n".join(["The weights have other classes, or another order.", *lines])
    remedy = "Nothing need change, unless a class that starts afresh is only spelt differently."
    yield Finding("other-classes/carried-over", "note", "load_from", message, remedy)


def _pretrained(root: Section, model: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    modules = dict(model.named_modules())
    for part in root.walk("model"):
        path = part.key.removeprefix("model").lstrip(".")
        places = [(init, "checkpoint", path) for init in part.sections("init_cfg")]
        places.append((part, "pretrained", path or "backbone"))
        for section, setting, owner in places:
            if isinstance(name := section.get(setting), str) and owner in modules:
                yield section.key_of(setting), name, modules[owner]


def _tensors(content: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """All but the optimizer's, at any depth: libraries keep weights under different keys."""
    found = {}
    for name, value in content.items():
        if isinstance(value, torch.Tensor):
            found[str(name)] = value
        elif isinstance(value, Mapping) and name not in ("optimizer", "meta", "message_hub"):
            found |= _tensors(value)
    return found


def _fingerprint(tensor: torch.Tensor) -> tuple[float, ...]:
    """It is the same for any order and shape of the same values."""
    if not tensor.numel():
        return ()
    return (tensor.numel(), *map(float, torch.aminmax(tensor.detach().float())))


def _lacks_backbone(absent: list[str], sizes: dict[str, int]) -> bool:
    inside = {name: size for name, size in sizes.items() if name.startswith("backbone.")}
    return sum(inside.get(name, 0) for name in absent) > (1 - _POOR_SHARE) * sum(inside.values())


def _remedy(
    stored: dict[str, torch.Tensor], absent: dict[str, nn.Parameter], *, is_poor: bool
) -> str:
    if not is_poor:
        return "Nothing need change if those layers are meant to start afresh."
    prefixes: Counter[str] = Counter()
    for own, parameter in absent.items():
        for name in (name for name, value in stored.items() if value.shape == parameter.shape):
            if name.endswith(f".{own}"):
                prefixes[f"have the prefix {name.removesuffix(own)!r}; give it as `prefix`"] += 1
            elif own.endswith(f".{name}"):
                part = own.removesuffix(f".{name}")
                in_recipe = ", or a recipe's pretrained_backbone" * (part == "backbone")
                prefixes[f"are those of {part}; use its init_cfg{in_recipe}"] += 1
    if prefixes.total() > len(absent) / 4:
        return f"The file's names {prefixes.most_common(1)[0][0]}."
    return f"Name weights of this model. The file begins with {some_of(stored, 2)}."


@register_check(
    stage="build",
    codes={
        "overwritten-weights": Code(
            "Your constructor sets a parameter, and `init_weights()` then draws it anew at random.",
            example="Text embeddings that `__init__` copies into a classifier's weight.",
            fix="Set it in the class's own `init_weights()`, after `super()`, or make it a buffer.",
        )
    },
    rehearsal_only=True,  # It builds two more models.
)
def check_constructor_weights_survive(context: Context) -> Iterator[Finding]:
    """A value on which two models with different seeds agree was set on purpose."""
    root = context.running_config
    if framework().INITIALISES_WHEN_BUILT or context.runs_script:
        return
    classes = user_classes_in(Section(root.get("model")))
    if not any(issubclass(cls, nn.Module) and "__init__" in vars(cls) for cls in classes):
        return
    models = [_built(make_config(plain(root.values)), seed) for seed in (0, 1)]
    if not (preset := _agreed(models)):
        return
    for model in models:
        model.init_weights()
    if lost := [name for name in preset if not _agree(models, name)]:
        yield Finding(
            "overwritten-weights",
            "warning",
            "model",
            f"__init__ sets {some_of(lost)}, but init_weights() then draws random values.",
            "Set it in the class's own init_weights(), after super(). Or make it a buffer.",
        )


def _built(cfg: Config, seed: int) -> Any:
    seed_everything(seed)
    return framework().bare_detector(cfg)


def _agreed(models: list[Any]) -> list[str]:
    """Without the constants that norm layers and biases start from."""
    varied = (
        name for name, one in models[0].named_parameters() if (one != one.flatten()[:1]).any()
    )
    return [name for name in varied if _agree(models, name)]


def _agree(models: list[Any], name: str) -> bool:
    return torch.equal(*(model.get_parameter(name) for model in models))


@register_check(
    stage="build",
    codes={
        "unread-setting/custom-key": Code(
            "A key of `paramwise_cfg.custom_keys` matches no parameter, so its factors do nothing.",
            example='`custom_keys={"backbones": dict(lr_mult=0.1)}`',
            fix="Use a part of a parameter's name, here `backbone`.",
        )
    },
)
def check_custom_keys(context: Context) -> Iterator[Finding]:
    model = context.model
    names = [name for name, _ in model.named_parameters()]
    parts = {part for name in names for part in name.split(".")}
    for groups in context.config.sections(f"{keys().optimizer_builder}.paramwise_cfg.custom_keys"):
        for key, factors in groups.values.items():
            if context.origins.is_users(groups.key) and not any(key in name for name in names):
                yield Finding(
                    "unread-setting/custom-key",
                    "warning" if "lr_mult" in factors else "note",
                    groups.key,
                    f"No parameter has {key!r} in its name.",
                    did_you_mean(key, parts, "Give a part of a name, such as 'backbone'."),
                )


@register_check(
    stage="build",
    codes={
        "frozen-at-random": Code(
            "Layers are frozen, and the config names no weights for them, so they stay random.",
            example="`frozen_stages=4` with `init_cfg=None`.",
            fix="Load pretrained weights, or set `frozen_stages=-1`.",
        ),
        "unlike-base/weights": Code(
            "A part starts from random weights, although the base config loads some for it and no "
            "setting asks for none. This is a note.",
            example="A new backbone with `_delete_=True`, which drops the base's `init_cfg` too.",
            fix="Name its weights in `init_cfg`, or write `init_cfg=None`.",
        ),
    },
)
def check_frozen_layers_have_weights(context: Context) -> Iterator[Finding]:
    model = context.model
    if _named_weights(context.config.values):
        return
    of_base = _named_weights(context.origins.zoo_values)
    trained = Counter(one.shape for one in model.parameters() if one.requires_grad)
    for name, part in model.named_children():
        key, settings = f"model.{name}", context.config.child("model").child(name)
        frozen = {path: one for path, one in part.named_parameters() if not one.requires_grad}
        lost = next((file for at, file in of_base.items() if is_within(at, key)), None)
        of_lost = f" The base config loads {lost} there." if lost else ""
        # What the base freezes, it freezes because it is pretrained.
        limit = 0 if lost else _FROZEN_SHARE * sum(one.numel() for one in part.parameters())
        # A frozen twin of layers that are trained, such as an averaged teacher, follows them.
        is_twin = has_user_code(model) and Counter(one.shape for one in frozen.values()) <= trained
        if sum(one.numel() for one in frozen.values()) > limit and not is_twin:
            layers = some_of(dict.fromkeys(path.partition(".")[0] for path in frozen))
            message = (
                f"The config names no weights, so these layers are frozen at random: {layers}."
            )
            remedy = "Load pretrained weights, or set frozen_stages=-1."
            yield Finding("frozen-at-random", "warning", key, message + of_lost, remedy)
        elif lost and not {"init_cfg", "pretrained"} & settings.values.keys():
            message = f"The {name} starts from random weights.{of_lost}"
            remedy = "Name its weights in init_cfg. If it is meant so, write init_cfg=None."
            yield Finding("unlike-base/weights", "note", key, message, remedy)


def _named_weights(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: one for key, one in flatten(values) if one and key.endswith(_WEIGHTS_SETTINGS)}


@register_check(
    stage="build",
    codes={
        "nothing-to-train": Code(
            "The checkpoint in `resume_from` has reached the end of the schedule already.",
            example='`resume_from = "epoch_12.pth"` in a run of 12 epochs, meant as fine-tuning.',
            fix="Name the file in `load_from`, or lengthen the run.",
        )
    },
)
def check_something_is_left_to_train(context: Context) -> list[Finding]:
    if (saved := context.resumed_from) is None:
        return []
    runner, progress = runner_settings(context.config), saved.progress
    epochs = runner.get("max_epochs")
    done, unit = (progress.epoch, "epochs") if epochs else (progress.iter, "steps")
    length = epochs or runner["max_iters"]
    if done < length:
        return []
    message = f"{saved.name} has done {done} {unit}, and the run has {length}: nothing would train."
    remedy = "To start a new run from its weights, name it in load_from. Or lengthen the run."
    return [Finding("nothing-to-train", "warning", "resume_from", message, remedy)]
