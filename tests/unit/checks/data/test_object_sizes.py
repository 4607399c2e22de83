from data_checks import causes, check_config, text_of

SMALL_INPUT = {"data.val.pipeline.1.img_scale": (24, 16)}
TWO_DETECTIONS = {"model.test_cfg.rcnn.max_per_img": 2}
TILES = {"odet_config": {"tile_size": 48}}


def test_boxes_that_resizing_leaves_a_few_pixels_wide():
    text = text_of(check_config(SMALL_INPUT), "warning", "tiny-after-resize")
    assert "data.val.pipeline.1.img_scale" in text
    assert "The median box shrinks from 88 pixels to 5.8" in text
    assert "`tile_size: 128`" in text
    for sound in ((), (SMALL_INPUT, TILES)):
        assert "tiny-after-resize" not in causes(check_config(*sound))


def test_the_limit_on_detections_counts_for_each_image_or_tile():
    code = "imperfect-score/detection-limit"
    assert "per image, 67% of the boxes" in text_of(check_config(TWO_DETECTIONS), "warning", code)
    for sound in ((), (TWO_DETECTIONS, TILES)):
        assert code not in causes(check_config(*sound))
