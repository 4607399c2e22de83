"""A recipe's settings. The template, the reference page and the type checks come from here."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict, get_type_hints

from msgspec import Meta

from odet.config.extras import (
    AmpDtype,
    AmpLevel,
    Count,
    Decay,
    ExportFormat,
    LossScale,
    NonNegative,
)
from odet.diagnostics.findings import Finding
from odet.recipes.reading import (
    GivenSettings,
    Item,
    bad_recipe,
    converted,
    gather,
    read_yaml,
    suggest_setting,
    yaml_text,
)

FORMAT_VERSION = 1

AnyPath = str | os.PathLike[str]
Text = Annotated[str, Meta(min_length=1, description="text")]
Names = Text | Annotated[list[str], Meta(min_length=1)]
Choice = Text | dict[str, Any]
"""A name, or a dictionary with a `name` and options."""
Share = Annotated[float, Meta(ge=0, le=1)]
Device = Annotated[
    str,
    Meta(
        pattern=r"^(cpu|mps|(cuda|gpu|npu)(:\d+(, ?\d+)*)?|\d+(, ?\d+)*)$", description="a device"
    ),
]


class EarlyStopping(TypedDict, total=False):
    monitor: Text
    patience: Count
    mode: Literal["max", "min"]
    min_delta: NonNegative


class ModelCheckpoint(TypedDict, total=False):
    every_n_epoch: Count
    every_n_iteration: Count
    keep_last: Count
    save_best: bool | Text


class Tensorboard(TypedDict, total=False):
    log_dir: Text
    comment: str


def _setting(category: str | None, help: str, example: str, *, sets: Iterable[str] = ()) -> Any:
    """A finding about one of the config keys in `sets` offers this setting as its remedy."""
    about = {"category": category, "help": help, "example": example, "sets": tuple(sets)}
    return field(default=None, metadata=about)


@dataclass(kw_only=True)
class TrainingConfig:
    """A recipe. A setting that is None keeps the model's value.

    Each field's `metadata` has its `help` and `category`. A value of the wrong type raises
    `OdetError` as it is set.
    """

    model: Text | None = _setting(
        None,
        "A config of the zoo, as `odet configs` lists it, or a .py config of your own.",
        "mmdet::yolox/yolox_tiny_8x8_300e_coco.py",
    )

    dataset_dir: Text | None = _setting(
        "data",
        "A folder of labelled images, in any format that odet reads.",
        "data/my_images",
        sets=[
            "data",
            "train_dataloader.dataset",
            "val_dataloader.dataset",
            "test_dataloader.dataset",
        ],
    )
    image_dir: Text | None = _setting(
        "data", "The folder of the images, if they are not found by themselves.", "data/photos"
    )
    train_split: Names | None = _setting(
        "data", "The splits to train on, as `odet check` names them.", "train"
    )
    val_split: Names | None = _setting("data", "The splits to evaluate during training.", "val")
    test_split: Names | None = _setting(
        "data",
        "The splits for `odet test`. Unset: the test split, else the validation data.",
        "test",
    )
    val_share: Annotated[float, Meta(gt=0, lt=1)] | None = _setting(
        "data",
        "Validate on this share of the training images. Unset: 0.2, if there is no such split.",
        "0.2",
    )
    classes: Names | None = _setting(
        "data", "The classes to learn, in label order. Unset: all of the data's.", "[cat, dog]"
    )
    image_size: Annotated[int, Meta(ge=64)] | None = _setting(
        "data", "The longer side of the largest training image. All other sizes follow.", "640"
    )
    pad_size: Annotated[int, Meta(ge=32, multiple_of=32)] | None = _setting(
        "data", "Pad training images to a square of this side, so that shapes stay the same.", "640"
    )
    tile_size: Annotated[int, Meta(ge=32)] | None = _setting(
        "data",
        "Train and evaluate on tiles with this side, in pixels of the image on disk.",
        "640",
    )
    keep_empty_images: bool | None = _setting(
        "data", "Train on images without boxes too, as examples of background.", "true"
    )

    flips: bool | Literal["horizontal", "vertical", "both"] | None = _setting(
        "augmentation", "The ways to mirror images at random. true: horizontal.", "both"
    )
    scale_jitter: Annotated[float, Meta(ge=0, lt=1)] | None = _setting(
        "augmentation", "Zoom each image in or out by up to this share, keeping its size.", "0.3"
    )
    color_jitter: Share | None = _setting(
        "augmentation",
        "Vary brightness, contrast and saturation by up to this share, and the hue a little.",
        "0.2",
    )
    mosaic: Share | None = _setting(
        "augmentation", "The share of images that are put together from parts of four.", "0.5"
    )

    output_dir: Text | None = _setting(
        "train", "The run folder. Unset: work_dirs/<recipe's name>.", "work_dirs/mine"
    )
    overwrite_output_dir: bool | None = _setting(
        "train", "Start again if the run folder holds a run, as --overwrite does.", "false"
    )
    pretrained: bool | Text | None = _setting(
        "train",
        "A whole detector to start from: a run folder, a file, a URL or hf://. "
        "true: the zoo's published one.",
        "true",
        sets=["load_from"],
    )
    pretrained_backbone: bool | Text | None = _setting(
        "train",
        "The backbone's weights: a path, a URL or hf://. false: train it from scratch.",
        "hf://timm/resnet18.a1_in1k",
        sets=["model.backbone.init_cfg"],
    )
    resume_from: Text | None = _setting(
        "train", "A checkpoint to resume from.", "work_dirs/mine/latest.pth"
    )
    epoch_num: Count | None = _setting(
        "train",
        "The run's length in epochs. The schedule moves with it.",
        "12",
        sets=["runner", "train_cfg.max_epochs"],
    )
    step_num: Count | None = _setting("train", "The run's length in steps, instead.", "5000")
    max_iters: Count | None = _setting(
        "train", "Stop after this step, leaving the schedule as it is.", "100"
    )
    batch_size: Count | None = _setting(
        "train",
        "The images in each step, on each device.",
        "8",
        sets=["data.samples_per_gpu", "train_dataloader.batch_size"],
    )
    val_batch_size: Annotated[int, Meta(ge=-1)] | None = _setting(
        "train", "The batch size in evaluation. -1: as in training.", "-1"
    )
    eval_strategy: Literal["epoch", "eval_epoch", "steps", "no"] | None = _setting(
        "train", "Evaluate after epochs (epoch or eval_epoch), after steps, or never.", "epoch"
    )
    eval_interval: Count | None = _setting(
        "train",
        "Epochs between evaluations.",
        "1",
        sets=["evaluation.interval", "train_cfg.val_interval"],
    )
    eval_steps: Count | None = _setting("train", "Steps between evaluations, instead.", "500")
    load_best_model_at_end: bool | None = _setting(
        "train", "End with the best weights in the model, and in final.pth.", "false"
    )
    export: ExportFormat | None = _setting(
        "train", "Export the best model as the run ends, as `odet export` does.", "onnx"
    )
    freeze: Names | None = _setting(
        "train", "Modules that do not learn, by name, pattern or class.", "[backbone, neck]"
    )
    freeze_bn: bool | None = _setting(
        "train", "Keep every BN layer's statistics, scale and shift as they start.", "false"
    )
    seed: Annotated[int, Meta(ge=0, lt=2**31)] | None = _setting(
        "train", "The random seed. Unset: the model's, or else a new one, which is recorded.", "42"
    )
    dataloader_num_workers: Annotated[int, Meta(ge=-1)] | None = _setting(
        "train",
        "Loading processes for each device. -1: as many as suit this machine.",
        "2",
        sets=["data.workers_per_gpu", "train_dataloader.num_workers"],
    )
    dataloader_pin_memory: bool | None = _setting(
        "train", "Page-lock batches, for a quicker copy to the GPU.", "false"
    )
    dataloader_drop_last: bool | None = _setting(
        "train",
        "Drop the last incomplete batch, instead of filling it with repeated images.",
        "false",
    )

    lr: Annotated[float, Meta(gt=0)] | None = _setting(
        "learning",
        "The learning rate.",
        "1e-3",
        sets=["optimizer.lr", "optim_wrapper.optimizer.lr"],
    )
    auto_scale_lr: bool | None = _setting(
        "learning", "Scale the learning rate from the model's batch size to yours.", "true"
    )
    optimizer: Choice | None = _setting(
        "learning",
        "A class of torch.optim, with any of its arguments.",
        "{name: AdamW, weight_decay: 0.05}",
        sets=["optimizer", "optim_wrapper.optimizer"],
    )
    lr_scheduler_type: Choice | None = _setting(
        "learning",
        "step, linear, cosine, cosine_with_restarts, polynomial, constant, constant_with_warmup "
        "or lambda_decay, with its options.",
        "{name: cosine, by_epoch: false}",
        sets=["lr_config", "param_scheduler"],
    )
    warmup_steps: Annotated[int, Meta(ge=0)] | None = _setting(
        "learning",
        "The warm-up's length in steps. Above 0, it wins over warmup_ratio.",
        "100",
        sets=["lr_config.warmup_iters"],
    )
    warmup_ratio: Share | None = _setting(
        "learning", "The warm-up's length as a share of all steps.", "0.1"
    )
    loss: Choice | None = _setting(
        "learning",
        "A loss of MMDetection's for the boxes or the classes, or several by their terms.",
        "{bbox: GIoULoss, cls: {gamma: 1.5}}",
    )
    gradient_accumulation_steps: Count | None = _setting(
        "learning",
        "The steps whose gradients make one update.",
        "1",
        sets=["optimizer_config.cumulative_iters", "optim_wrapper.accumulative_counts"],
    )
    max_grad_norm: NonNegative | None = _setting(
        "learning", "Clip gradients to this norm. 0: do not.", "35"
    )
    ema_decay: Decay | None = _setting(
        "learning", "Evaluate and save a moving average of the weights. 0: do not.", "0.999"
    )

    metric: Names | None = _setting(
        "metrics",
        "bbox or segm for COCO's AP, mAP for VOC's AP50, or a list. The first ranks checkpoints.",
        "bbox",
        sets=["evaluation.metric", "val_evaluator.metric"],
    )
    val_loss: bool | None = _setting(
        "metrics", "Also compute the loss on the validation images.", "true"
    )

    print_steps: Count | None = _setting(
        "logging",
        "Steps between lines of the log.",
        "50",
        sets=["log_config.interval", "default_hooks.logger.interval"],
    )

    early_stopping: bool | EarlyStopping | None = _setting(
        "callback",
        "Stop after `patience` evaluations in which `monitor` gains no more than `min_delta`.",
        "{monitor: bbox_mAP, patience: 4, mode: max, min_delta: 0}",
    )
    model_checkpoint: ModelCheckpoint | None = _setting(
        "callback",
        "How often to save, how many to keep, and by which metric to keep the best.",
        "{every_n_epoch: 1, keep_last: 3, save_best: true}",
        sets=["checkpoint_config", "evaluation.save_best", "default_hooks.checkpoint"],
    )
    tensorboard: bool | Tensorboard | None = _setting(
        "callback",
        "Write TensorBoard's events to `log_dir`, or tf_logs in the run folder, under `comment`.",
        "{comment: first try}",
    )

    device_str: Device | None = _setting(
        "device", "cpu, mps, npu, cuda, or GPUs by index. Several get a rank each.", "cuda:0,1"
    )
    sync_bn: bool | None = _setting("device", "Share BN's statistics among the GPUs.", "false")

    amp: bool | None = _setting("speed", "Compute in half precision.", "true")
    amp_level: AmpLevel | None = _setting(
        "speed", "O1: where torch finds it safe. O2: in all layers but BN.", "O1"
    )
    amp_dtype: AmpDtype | None = _setting(
        "speed", "bf16 or fp16. Unset: bf16, where the device has it.", "fp16"
    )
    amp_loss_scale: LossScale | None = _setting("speed", "For fp16: dynamic, or a number.", "512")
    amp_keep_fp32: Names | None = _setting(
        "speed", "Modules to keep in fp32, by name, pattern or class.", "[neck]"
    )
    compile: bool | None = _setting("speed", "Compile backbone, neck and dense head.", "false")
    channels_last: bool | None = _setting(
        "speed", "Use the channels-last memory format, which suits half precision.", "false"
    )
    fast_loader: bool | None = _setting(
        "speed", "Decode at reduced size, or on the GPU, and normalise on the device.", "true"
    )
    multigrid: bool | None = _setting(
        "speed", "Take fewer steps, in cycles of smaller images and larger batches.", "false"
    )

    ignore_findings: Names | None = _setting(
        None, "The codes of findings that you have seen and accept.", "[leak, empty-class]"
    )
    overrides: dict[str, Any] | None = _setting(
        None,
        "Any key of the compiled config, as -o takes it.",
        "{model.test_cfg.score_thr: 0.01}",
    )

    def __new__(cls, **settings: Any) -> Self:
        for name in settings.keys() - {one.name for one in fields(cls)}:
            raise TypeError(_no_such_setting(name))
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in setting_kinds():
            raise AttributeError(_no_such_setting(name))
        findings: list[Finding] = []
        item = Item.of(value, "TrainingConfig")
        super().__setattr__(name, converted(setting_kinds()[name], name, item, findings))
        _warn_about(findings)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """By category, as `to_dict` gives it, or flat."""
        return cls._of(Item.of(content, "TrainingConfig"))

    @classmethod
    def from_yaml(cls, file: AnyPath) -> Self:
        return cls._of(read_yaml(Path(file), os.fspath(file)))

    @classmethod
    def from_json(cls, file: AnyPath) -> Self:
        try:
            return cls._of(Item.of(json.loads(Path(file).read_bytes()), os.fspath(file)))
        except (OSError, ValueError) as error:
            message = f"It cannot be read as JSON: {error}."
            raise bad_recipe(message, os.fspath(file), "Correct it, or save it again.") from None

    @classmethod
    def _of(cls, document: Item) -> Self:
        gathered = gather_settings(document)
        _warn_about(gathered.findings)
        return cls(**gathered.values)

    def to_dict(self) -> dict[str, Any]:
        """The settings that are set, by category."""
        content: dict[str, Any] = {"version": FORMAT_VERSION}
        for setting in fields(self):
            if (value := getattr(self, setting.name)) is not None:
                category = setting.metadata["category"]
                holder = content.setdefault(category, {}) if category else content
                holder[setting.name] = Item.of(value, "").value  # A copy.
        return content

    def to_yaml(self, file: AnyPath | None = None) -> str:
        """Returns the text, and writes it to `file` if one is given."""
        return _written(yaml_text(self.to_dict()), file)

    def to_json(self, file: AnyPath | None = None) -> str:
        """Returns the text, and writes it to `file` if one is given."""
        return _written(json.dumps(self.to_dict(), indent=2, ensure_ascii=False) + "\n", file)


@cache
def setting_kinds() -> dict[str, Any]:
    return get_type_hints(TrainingConfig, include_extras=True)


@cache
def setting_categories() -> dict[str, str | None]:
    return {setting.name: setting.metadata["category"] for setting in fields(TrainingConfig)}


def gather_settings(document: Item, overrides: Mapping[str, Any] | None = None) -> GivenSettings:
    return gather(document, overrides or {}, setting_kinds(), setting_categories(), FORMAT_VERSION)


def _no_such_setting(name: str) -> str:
    return f"TrainingConfig has no setting {name!r}. {suggest_setting(name, setting_categories())}"


def _warn_about(findings: list[Finding]) -> None:
    for finding in findings:
        warnings.warn(str(finding), stacklevel=4)


def _written(text: str, file: AnyPath | None) -> str:
    if file is not None:
        Path(file).write_text(text, encoding="utf-8")
    return text
