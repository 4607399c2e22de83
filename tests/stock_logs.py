"""Write JSON logs as stock MMDetection 2 and 3 do."""

import json
from pathlib import Path


def write_log(file, config, *records):
    lines = [{"env_info": "", "config": config}, *records]
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Path(file)


def trained(epoch, step, loss):
    return dict(mode="train", epoch=epoch, iter=step, lr=0.01, loss=loss, time=0.1)


def evaluated(epoch, value):
    return dict(mode="val", epoch=epoch, iter=99, lr=0.01, bbox_mAP=value, bbox_mAP_copypaste="0")


def write_scalars(folder, config, *records):
    """`folder` is the one that MMEngine makes in the run folder at each start."""
    (file := Path(folder, "vis_data/scalars.json")).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    if config:
        file.with_name("config.py").write_text(config)
    return file


def trained3(epoch, step, loss):
    return dict(lr=0.01, data_time=0.1, loss=loss, time=0.1, epoch=epoch, iter=step, step=step)


def evaluated3(step, value):
    return {"coco/bbox_mAP": value, "data_time": 0.1, "time": 0.1, "step": step}
