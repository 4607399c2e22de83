import pytest
import torch

from odet.config.sections import Section
from odet.rehearsal import shrink


@pytest.mark.parametrize(
    ("more", "scale", "expected"),
    [
        ({}, shrink.Scale(160), (20, 60)),
        ({}, shrink.Scale(160, has_few_boxes=False), (100, 300)),
        ({"load_from": "detector.pth"}, shrink.Scale(160), (100, 300)),
    ],
)
def test_a_users_model_has_fewer_queries_unless_weights_must_fit(
    monkeypatch, more, scale, expected
):
    monkeypatch.setattr(shrink, "user_classes_in", lambda model: [object])
    model = {
        "backbone": {"init_cfg": {"checkpoint": "backbone.pth"}},
        "rpn_head": {"num_proposals": 100},
        "roi_head": {"num_query": 300},
    }
    shrink.shrink(Section({"model": model, **more}), scale, torch.device("cpu"), [])
    assert (model["rpn_head"]["num_proposals"], model["roi_head"]["num_query"]) == expected
