"""A DETR of `transformers` is known by its config.json. benchmarks/hub_parity.py compares them."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import odet
from odet.backends.mmdet2.interface import read_initial_weights
from odet.engine.hub_detr import HubDetr
from odet.storage.downloads import HubName

SETTINGS = {
    "model_type": "detr",
    "architectures": ["DetrForObjectDetection"],
    "backbone": "resnet50",
    "encoder_layers": 1,
    "decoder_layers": 1,
    "num_queries": 5,
    "id2label": {"1": "dog", "0": "cat"},
}


@pytest.fixture
def repository(monkeypatch):
    """The folder of hf://lab/any-name in the Hub's cache, which is read without the network."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "hub")
    top, commit = Path("hub/models--lab--any-name"), "a" * 40
    (top / "refs").mkdir(parents=True)
    (top / "refs/main").write_text(commit)
    (folder := top / "snapshots" / commit).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS))
    (folder / "preprocessor_config.json").write_text('{"size": 64, "max_size": 96}')
    return folder


def transformers_weights():
    """Zeros, under the names that `transformers` gives a DETR with one layer of each kind."""
    from torchvision.models import resnet50

    with torch.device("meta"):
        backbone = resnet50().state_dict()
    shapes = {f"model.backbone.conv_encoder.model.{k}": one.shape for k, one in backbone.items()}
    layers = {"model.input_projection": (256, 2048, 1, 1), "model.decoder.layernorm": (256,)}
    layers |= {f"bbox_predictor.layers.{n}": (side, 256) for n, side in enumerate((256, 256, 4))}
    layers["class_labels_classifier"] = (3, 256)
    for part, attentions in {"encoder": ["self"], "decoder": ["self", "encoder"]}.items():
        own = {"fc1": (2048, 256), "fc2": (256, 2048), "final_layer_norm": (256,)}
        for kind in attentions:
            own |= {f"{kind}_attn.{role}_proj": (256, 256) for role in ("q", "k", "v", "out")}
            own[f"{kind}_attn_layer_norm"] = (256,)
        layers |= {f"model.{part}.layers.0.{name}": shape for name, shape in own.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes["model.query_position_embeddings.weight"] = (5, 256)
    return {name: torch.zeros(shape, dtype=torch.float16) for name, shape in shapes.items()}


def test_every_weight_finds_its_place_and_the_config_gives_the_classes(repository):
    weights = transformers_weights()
    weights["class_labels_classifier.bias"] += torch.tensor([1, 6, 3]).log()
    safetensors.torch.save_file(weights, repository / "model.safetensors")
    found = odet.Detector("hf://lab/any-name")(np.zeros((40, 80, 3), np.uint8))
    assert (found.class_names, found.labels.tolist()) == (["cat", "dog"], [1] * 5)
    assert found.scores == pytest.approx([0.6] * 5, abs=1e-3)
    assert found.boxes[0] == pytest.approx([20, 10, 60, 30])


def converted(names, classes):
    model = HubDetr(HubName.of("hf://lab/net"), {"id2label": dict(enumerate(names))})
    rows = torch.arange(len(names) + 1)
    weights = {f"class_labels_classifier.{kind}": rows for kind in ("weight", "bias")}
    for number, part in enumerate("qkv"):
        weights[f"model.encoder.layers.0.self_attn.{part}_proj.bias"] = torch.tensor([number])
    return model.converted(weights, classes)["state_dict"]


def test_rows_follow_the_configs_classes_and_projections_are_joined_in_order():
    state = converted(["cat", "dog", "owl"], ["owl", "cat"])
    assert state["bbox_head.fc_cls.bias"].tolist() == [2, 0, 3]
    joined = state["bbox_head.transformer.encoder.layers.0.attentions.0.attn.in_proj_bias"]
    assert joined.tolist() == [0, 1, 2]


def test_cocos_unused_ids_are_dropped():
    names = ["N/A", "person", *map(str, range(2, 90)), "toothbrush"]
    rows = converted(names, ())["bbox_head.fc_cls.bias"].tolist()
    assert (len(rows), rows[0], rows[10:12], rows[-2:]) == (81, 1, [11, 13], [90, 91])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "yolos"}, "type is 'yolos'"),
        ({"architectures": ["DetrForSegmentation"]}, "not a DetrForObjectDetection"),
        ({"backbone": "convnext_tiny"}, "but convnext_tiny"),
        ({"dilation": True}, "only with dilation = False"),
    ],
)
def test_another_model_is_refused_with_the_reason(repository, change, said):
    (repository / "config.json").write_text(json.dumps(SETTINGS | change))
    with pytest.raises(odet.OdetError, match=said):
        odet.Detector("hf://lab/any-name")


def test_a_run_starts_from_the_converted_weights_with_all_their_classes(repository):
    weights = {f"class_labels_classifier.{kind}": torch.arange(3) for kind in ("weight", "bias")}
    safetensors.torch.save_file(weights, repository / "model.safetensors")
    saved = read_initial_weights("hf://lab/any-name")
    assert (saved.classes, saved.is_converted) == (("cat", "dog"), True)
    assert saved.weights["bbox_head.fc_cls.bias"].tolist() == [0, 1, 2]
