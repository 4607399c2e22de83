import pytest

import odet
from odet.backends.mmdet2.model import bare_detector
from odet.backends.mmdet2.onnx.decoders import decoder_for
from odet.diagnostics.findings import OdetError


def decoder_of(overrides):
    return decoder_for(bare_detector(odet.load_config("learner.py", overrides)))


def test_a_standard_mask_rcnn_is_accepted():
    assert decoder_of({}).masks is not None


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"model.test_cfg.rcnn.nms.type": "soft_nms"}, "no operator for soft_nms"),
        ({"model.neck.conv_cfg": {"type": "DCNv2"}}, "no operator for ModulatedDeformConv2dPack"),
        ({"model.roi_head.bbox_roi_extractor.type": "GenericRoIExtractor"}, "has GenericRoI"),
    ],
)
def test_a_part_with_no_onnx_form_is_named(overrides, said):
    with pytest.raises(OdetError, match=said) as raised:
        decoder_of(overrides)
    assert raised.value.finding.cause == "not-exportable"
