"""Where each generation of MMDetection keeps a setting in its config.

Code that reads or changes a config asks `keys()`, so that it serves both generations.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from odet.project.generation import Generation, generation

SPLITS = ("train", "val", "test")

_OF_BOTH = (
    *("model", "train_cfg", "test_cfg", "custom_hooks", "custom_imports", "auto_scale_lr"),
    *("load_from", "work_dir", "log_level", "find_unused_parameters"),
    # odet's own, in either generation.
    *("seed", "diff_seed", "deterministic", "resume_from", "auto_resume"),
    *("no_validate", "no_data_checks", "checkpoint_minutes"),
    *("debug_config", "ignore_findings", "odet_config"),
)


@dataclass(frozen=True, kw_only=True)
class Keys:
    """Each is a dotted key. `{}` stands for the name of a split."""

    own_settings: tuple[str, ...]
    """The top-level settings that the other generation does not have."""

    # Data.
    data: tuple[str, ...]
    """The top-level settings that hold the datasets and their loaders."""
    dataset_of_split: str
    batch_size: str
    """Of training, as is `workers`."""
    val_batch_size: str
    workers: str
    persistent_workers: str

    # Inside a dataset.
    classes: str
    image_folders: tuple[str, ...]
    """The usual one first."""
    paths: tuple[str, ...]
    """Those that must exist."""
    storage_client: str
    drops_empty_images: str
    least_box_side: str

    # Inside a transform or a sample.
    sizes: tuple[str, ...]
    """The names under which a transform takes the size to resize to. The usual one is first."""
    keeps_ratio: bool
    """What a resize does if it has no `keep_ratio`."""
    flip_probability: str
    labels: str

    # Training.
    optimizer: str
    optimizer_builder: str
    """It holds `constructor` and `paramwise_cfg`."""
    optimizer_step: str
    """It says how gradients are scaled, clipped and applied."""
    clipping: str
    """A name inside `optimizer_step`."""
    accumulated_steps: str
    schedule: str
    length: str
    """It holds `max_epochs` or `max_iters`."""
    hooks: tuple[str, ...]
    """Where the user lists hooks."""
    services: str
    """The list of the places that the log goes to."""
    log: str
    checkpoint: str

    # Evaluation.
    metrics_of_split: str
    evaluation_schedule: str
    evaluation_interval: str
    evaluation_start: str
    """This and the one before are names inside `evaluation_schedule`."""
    result_files: str
    """The setting of a metric that keeps the files of its results."""
    best: str
    """It holds `save_best` and `rule`."""

    # The process.
    distributed: str
    cudnn_benchmark: str
    opencv_threads: str
    start_method: str

    @property
    def top_level(self) -> tuple[str, ...]:
        """Every top-level name that is a setting, and no mere variable."""
        return *self.own_settings, *_OF_BOTH

    def dataset(self, split: str) -> str:
        return self.dataset_of_split.format(split)

    def metrics(self, split: str = "val") -> str:
        return self.metrics_of_split.format(split)

    def split_of(self, key: str) -> str | None:
        """The split whose dataset holds a key."""
        return next((s for s in SPLITS if f"{key}.".startswith(f"{self.dataset(s)}.")), None)


KEYS: Mapping[Generation, Keys] = {
    2: Keys(
        own_settings=(
            *("data", "optimizer", "optimizer_config", "lr_config", "momentum_config", "runner"),
            *("evaluation", "checkpoint_config", "log_config", "total_epochs", "workflow", "fp16"),
            *("model_wrapper", "dist_params", "cudnn_benchmark", "gpu_ids", "device"),
            *("opencv_num_threads", "mp_start_method"),
        ),
        data=("data",),
        dataset_of_split="data.{}",
        batch_size="data.samples_per_gpu",
        val_batch_size="data.val_dataloader.samples_per_gpu",
        workers="data.workers_per_gpu",
        persistent_workers="data.persistent_workers",
        classes="classes",
        image_folders=("img_prefix",),
        paths=("ann_file", "img_prefix", "seg_prefix", "proposal_file"),
        storage_client="file_client_args",
        drops_empty_images="filter_empty_gt",
        least_box_side="min_size",
        sizes=("img_scale",),
        keeps_ratio=True,
        flip_probability="flip_ratio",
        labels="gt_labels",
        optimizer="optimizer",
        optimizer_builder="optimizer",
        optimizer_step="optimizer_config",
        clipping="grad_clip",
        accumulated_steps="optimizer_config.cumulative_iters",
        schedule="lr_config",
        length="runner",
        hooks=("custom_hooks",),
        services="log_config.hooks",
        log="log_config",
        checkpoint="checkpoint_config",
        metrics_of_split="evaluation",
        evaluation_schedule="evaluation",
        evaluation_interval="interval",
        evaluation_start="start",
        result_files="jsonfile_prefix",
        best="evaluation",
        distributed="dist_params",
        cudnn_benchmark="cudnn_benchmark",
        opencv_threads="opencv_num_threads",
        start_method="mp_start_method",
    ),
    3: Keys(
        own_settings=(
            *("train_dataloader", "val_dataloader", "test_dataloader", "val_cfg"),
            *("val_evaluator", "test_evaluator", "optim_wrapper", "param_scheduler"),
            *("default_hooks", "default_scope", "env_cfg", "visualizer", "log_processor"),
            *("resume", "randomness", "launcher", "experiment_name", "runner_type"),
            *("data_preprocessor", "model_wrapper_cfg", "sync_bn", "compile"),
            *("activation_checkpointing", "efficient_conv_bn_eval", "tta_model", "tta_pipeline"),
        ),
        data=("train_dataloader", "val_dataloader", "test_dataloader"),
        dataset_of_split="{}_dataloader.dataset",
        batch_size="train_dataloader.batch_size",
        val_batch_size="val_dataloader.batch_size",
        workers="train_dataloader.num_workers",
        persistent_workers="train_dataloader.persistent_workers",
        classes="metainfo.classes",
        image_folders=("data_prefix.img", "data_prefix.sub_data_root", "data_prefix.img_path"),
        paths=(
            *("ann_file", "data_prefix.img", "data_prefix.sub_data_root"),
            *("data_prefix.seg", "proposal_file"),
        ),
        storage_client="backend_args",
        drops_empty_images="filter_cfg.filter_empty_gt",
        least_box_side="filter_cfg.bbox_min_size",
        sizes=("scale", "scales", "img_scale"),
        keeps_ratio=False,
        flip_probability="prob",
        labels="gt_bboxes_labels",
        optimizer="optim_wrapper.optimizer",
        optimizer_builder="optim_wrapper",
        optimizer_step="optim_wrapper",
        clipping="clip_grad",
        accumulated_steps="optim_wrapper.accumulative_counts",
        schedule="param_scheduler",
        length="train_cfg",
        hooks=("custom_hooks", "default_hooks"),
        services="visualizer.vis_backends",
        log="default_hooks.logger",
        checkpoint="default_hooks.checkpoint",
        metrics_of_split="{}_evaluator",
        evaluation_schedule="train_cfg",
        evaluation_interval="val_interval",
        evaluation_start="val_begin",
        result_files="outfile_prefix",
        best="default_hooks.checkpoint",
        distributed="env_cfg.dist_cfg",
        cudnn_benchmark="env_cfg.cudnn_benchmark",
        opencv_threads="env_cfg.mp_cfg.opencv_num_threads",
        start_method="env_cfg.mp_cfg.mp_start_method",
    ),
}


def keys() -> Keys:
    """Those of the generation that this process runs."""
    return KEYS[generation()]
