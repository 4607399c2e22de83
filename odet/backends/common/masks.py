"""Paste a mask into its image, as the mask heads of both generations do."""

import numpy as np
import torch

from odet.backends.common.available import find


def paste_mask(
    probabilities: np.ndarray, box: np.ndarray, image_shape: tuple[int, ...]
) -> tuple[np.ndarray, tuple[slice, slice]]:
    masks, boxes = torch.from_numpy(probabilities)[None, None], torch.from_numpy(box)[None]
    paste = find("models.roi_heads.mask_heads.fcn_mask_head._do_paste_mask")
    pasted, region = paste(masks, boxes, *image_shape)
    return (pasted[0] >= 0.5).numpy(), region
