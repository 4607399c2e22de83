import numpy as np

from odet.data.detections import Detections
from odet.reporting.drawing import Painter


def test_names_in_any_script_are_drawn_and_masks_are_tinted():
    painter = Painter(["猫", "犬", "кот", "고양이", "\U0010fffd"])
    assert painter.names_without_font == ["\U0010fffd"]
    mask = np.zeros((120, 160), bool)
    mask[60:80, 60:80] = True
    box, pixels = np.array([[40.0, 40, 100, 100]]), np.zeros((120, 160, 3), np.uint8)
    drawn = [
        np.array(painter.paint(pixels, Detections(box, np.ones(1), np.array([label]), [mask])))
        for label in (0, 1)
    ]
    assert tuple(drawn[1][100, 70]) == painter.colours[1] != painter.colours[0]
    assert drawn[1][70, 70].any()
    assert not drawn[1][90, 70].any()
    ink = [image[28:40, 40:60].max(2) < 100 for image in drawn]
    assert (ink[0] != ink[1]).sum() > 15  # Letters that a font lacks would all look alike.
