"""What an export needs of MMDetection 3.

The modules are imported on use, since they need a recent torch and parts that a fork may lack.
"""

from typing import TYPE_CHECKING, Any

from odet.config.sections import Section
from odet.engine.inference import inference_source
from odet.engine.onnx.preprocessing import Preprocessing

if TYPE_CHECKING:
    from odet.engine.onnx.graph import Decoder


def describe_preprocessing(root: Section, detector: Any) -> Preprocessing:
    from odet.backends.mmdet3.onnx.preprocessing import preprocessing_of

    return preprocessing_of(inference_source(root), detector)


def onnx_decoder(root: Section, detector: Any) -> "Decoder":
    from odet.backends.mmdet3.onnx.decoders import decoder_for

    return decoder_for(detector, inference_source(root))
