"""What became of the names of MMDetection 2 in MMDetection 3."""

import re

from odet.project.generation import generation

RENAMED = {
    # At the top of a config.
    "data": "train_dataloader, val_dataloader and test_dataloader",
    "optimizer": "optim_wrapper.optimizer",
    "optimizer_config": "optim_wrapper",
    "lr_config": "param_scheduler",
    "momentum_config": "param_scheduler",
    "runner": "train_cfg.max_epochs or train_cfg.max_iters",
    "total_epochs": "train_cfg.max_epochs",
    "workflow": "train_cfg.val_interval",
    "evaluation": "val_evaluator and train_cfg.val_interval",
    "checkpoint_config": "default_hooks.checkpoint",
    "log_config": "default_hooks.logger",
    "fp16": "optim_wrapper with type='AmpOptimWrapper'",
    "img_norm_cfg": "model.data_preprocessor",
    "dist_params": "env_cfg.dist_cfg",
    "cudnn_benchmark": "env_cfg.cudnn_benchmark",
    # Arguments.
    "samples_per_gpu": "train_dataloader.batch_size",
    "workers_per_gpu": "train_dataloader.num_workers",
    "classes": "metainfo=dict(classes=...), in each dataset",
    "img_prefix": "data_prefix=dict(img=...)",
    "seg_prefix": "data_prefix=dict(seg=...)",
    "filter_empty_gt": "filter_cfg=dict(filter_empty_gt=...)",
    "img_scale": "scale",
    "flip_ratio": "prob",
    "multiscale_mode": "RandomResize or RandomChoiceResize",
    "grad_clip": "optim_wrapper.clip_grad",
    "cumulative_iters": "optim_wrapper.accumulative_counts",
    "jsonfile_prefix": "outfile_prefix",
    "pretrained": "the backbone's init_cfg",
    # Classes.
    "DefaultFormatBundle": "PackDetInputs",
    "Collect": "PackDetInputs",
    "EpochBasedRunner": "EpochBasedTrainLoop",
    "IterBasedRunner": "IterBasedTrainLoop",
    "TextLoggerHook": "LoggerHook",
    "TensorboardLoggerHook": "TensorboardVisBackend, in visualizer.vis_backends",
    "WandbLoggerHook": "WandbVisBackend, in visualizer.vis_backends",
    "ExpMomentumEMAHook": "EMAHook with ema_type='ExpMomentumEMA'",
    "CustomDataset": "BaseDetDataset",
}


def advice_on_old_name(name: str) -> str | None:
    """For a name that a config of MMDetection 3 has in vain."""
    if generation() == 3 and name in RENAMED:
        return f"That is a name of MMDetection 2. In MMDetection 3, use {RENAMED[name]}."
    return None


def new_names_for(text: str) -> list[str]:
    """A sentence for each setting of MMDetection 2 that a text has in backticks."""
    quoted = " ".join(re.findall(r"`([^`]+)`", text))
    names = dict.fromkeys(re.findall(r"(?<![\w./-])\w+(?![\w/-])", quoted))
    return [f"In MMDetection 3, `{name}` is {RENAMED[name]}." for name in names if name in RENAMED]
