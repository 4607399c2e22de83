import pytest

from odet import OdetError
from odet.diagnostics.findings import require_metric


def test_a_metric_that_the_evaluation_lacks_is_refused():
    require_metric("bbox_mAP", {"bbox_mAP": 0.0}, "evaluation.save_best")
    with pytest.raises(OdetError, match="Did you mean 'bbox_mAP'") as caught:
        require_metric("bbox_map", {"bbox_mAP": 0.0}, "evaluation.save_best")
    assert caught.value.finding.cause == "unknown-metric"
