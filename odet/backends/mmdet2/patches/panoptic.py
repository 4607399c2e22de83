"""Give MMDetection 2 odet's stand-in for `panopticapi`."""

from multiprocessing import cpu_count
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

from mmdet.datasets.pipelines import loading

from odet.backends.common.available import module_or_empty
from odet.backends.common.panoptic import Tallies, segment_colours, segment_ids


def install() -> None:
    coco_panoptic = module_or_empty("datasets.coco_panoptic")
    panoptic_evaluation = module_or_empty("datasets.api_wrappers.panoptic_evaluation")
    vars(coco_panoptic).update(panopticapi=True, id2rgb=segment_colours, VOID=0)
    vars(panoptic_evaluation).update(PQStat=Tallies, rgb2id=segment_ids)
    loading.rgb2id = segment_ids
    # Threads, because a spawned process would not have these patches.
    panoptic_evaluation.multiprocessing = SimpleNamespace(Pool=ThreadPool, cpu_count=cpu_count)
