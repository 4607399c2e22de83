"""A trained detector as an ONNX graph, from the padded picture to its final detections."""

from odet.compat import setup

setup()
