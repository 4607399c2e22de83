"""Stand-ins whose annotation file is a plain list: of XML files, or of pictures with arrays."""

import pickle

import numpy as np

from odet.data.formats.voc import write_voc
from odet.data.standins.drawing import Order, Settings


def write_xml(order: Order) -> Settings:
    annotations, file = order.draw(order.folder / order.img_subdir), order.folder / "split.txt"
    write_voc(annotations, order.folder / order.ann_subdir, file, order.img_subdir)
    return order.settings(annotations, file)


def write_arrays(order: Order) -> Settings:
    """What MMDetection calls its middle format, which `CustomDataset` reads."""
    annotations = order.draw()
    infos = [
        {
            "filename": picture.name,
            "width": picture.width,
            "height": picture.height,
            "ann": {
                "bboxes": np.array([one.corners for one in picture.instances], np.float32),
                "labels": np.array(
                    [order.classes.index(one.class_name) for one in picture.instances]
                ),
                "masks": [one.mask for one in picture.instances],
                "seg_map": order.map_name(picture),
            },
        }
        for picture in annotations.pictures
    ]
    (file := order.folder / "annotations.pkl").write_bytes(pickle.dumps(infos))
    return order.settings(annotations, file)
