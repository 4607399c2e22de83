"""`odet.framework.Framework` for MMDetection 3.x. That protocol documents each function."""

# ruff: noqa: F401 - the protocol says which of the imported names are passed on.

from typing import Any

from mmengine.dataset import Compose as compose  # noqa: N813
from mmengine.dataset import pseudo_collate as collate
from mmengine.dist import collect_results_cpu as collect_through_folder

from odet.backends.common.masks import paste_mask
from odet.backends.mmdet3.augmentation import switch_on_test_time_augmentation
from odet.backends.mmdet3.build import build_config_hooks, build_runner
from odet.backends.mmdet3.components import (
    PACKAGES,
    norm_layers,
    registered_classes,
    registry,
    replaced_functions,
    role,
)
from odet.backends.mmdet3.configs import (
    asks_for_fp16,
    complete_config,
    make_config,
    read_config,
    without_fp16,
)
from odet.backends.mmdet3.datasets import (
    READING_METHODS,
    SAMPLE_METHODS,
    SYNTHETIC_WRITERS,
    annotation_of,
    at_largest_scale,
    build_datasets,
    build_evaluation_split,
    build_source,
    build_training_split,
    classes_in_config,
    configured_names,
    fast_loader_obstacle,
    ground_truth,
    known_labels,
    listed_image,
    prepare_sample,
    speed_up,
    thing_classes,
)
from odet.backends.mmdet3.hooks import why_hook_cannot_be_rehearsed
from odet.backends.mmdet3.inference import (
    evaluate_test_split,
    file_fields,
    image_fields,
    inference_steps,
    largest_test_batch,
    meta_of_weights,
    prepare_for_inference,
    show_result,
    write_in_dataset_format,
)
from odet.backends.mmdet3.loader import build_loader
from odet.backends.mmdet3.log import logger, without_own_log_handlers
from odet.backends.mmdet3.model import (
    INITIALISES_WHEN_BUILT,
    OnDevice,
    at_its_most_demanding,
    bare_detector,
    build_model,
)
from odet.backends.mmdet3.onnx import describe_preprocessing, onnx_decoder
from odet.backends.mmdet3.patches.checkpoints import load_existing
from odet.backends.mmdet3.patches.datasets import keep_images, limit_redraws
from odet.backends.mmdet3.patches.training import as_imported_with_gpu
from odet.backends.mmdet3.samples import (
    as_result,
    batch_images,
    batch_parts,
    content_of,
    input_shapes,
    keep_objects,
    last_image_metadata,
    result_like,
    sample_parts,
    set_last_image_metadata,
    unwrap,
    with_image,
    with_masks_encoded,
    with_own_annotations,
    without_boxes,
)
from odet.backends.mmdet3.script import config_of_script
from odet.storage.checkpoints import Checkpoint
from odet.storage.loading import load_from_local

adoption = None
wrap_model = OnDevice
read_initial_weights = Checkpoint.read


def load_checkpoint(name: str) -> Any:
    if "://" in name:
        return load_existing(name, "cpu", "silent")
    return load_from_local(name, lazy=True)
