"""Faster R-CNN R50 on PASCAL VOC 2007 and 2012, keeping the best checkpoint and the last."""

_base_ = "mmdet::pascal_voc/faster_rcnn_r50_fpn_1x_voc0712.py"

evaluation = dict(save_best="mAP")
checkpoint_config = dict(max_keep_ckpts=1)
