"""Run a DETR of Hugging Face `transformers` as the zoo's DETR, which has the same layers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from odet.data.parsing import parse_json
from odet.diagnostics.findings import OdetError
from odet.storage.downloads import HUB_PREFIX, HubName

if TYPE_CHECKING:
    from odet.storage.checkpoints import Checkpoint

ZOO_DETR = "mmdet::detr/detr_r50_8x2_150e_coco.py"
CLASSIFIER = "class_labels_classifier"

# Any other value would need another model, or would silently compute something else.
_FIXED_SETTINGS = {
    "d_model": 256,
    "encoder_attention_heads": 8,
    "decoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
    "decoder_ffn_dim": 2048,
    "activation_function": "relu",
    "position_embedding_type": "sine",
    "dilation": False,
    "use_timm_backbone": True,
}
_DEPTHS = {"resnet50": 50, "resnet101": 101, "resnet152": 152}
_COCO_IDS = 91
_UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)

# Applied in order, each to the result of the one before.
_RENAMED = (
    (r"^model\.backbone\.(conv_encoder\.)?model\.", "backbone."),
    (r"^model\.input_projection\.", "bbox_head.input_proj."),
    (r"^model\.query_position_embeddings\.", "bbox_head.query_embedding."),
    (rf"^{CLASSIFIER}\.", "bbox_head.fc_cls."),
    (r"^bbox_predictor\.layers\.0\.", "bbox_head.reg_ffn.layers.0.0."),
    (r"^bbox_predictor\.layers\.1\.", "bbox_head.reg_ffn.layers.1."),
    (r"^bbox_predictor\.layers\.2\.", "bbox_head.fc_reg."),
    (r"^model\.", "bbox_head.transformer."),
    (r"\.layernorm\.", ".post_norm."),
    (r"\.self_attn\.", ".attentions.0.attn."),
    (r"\.encoder_attn\.", ".attentions.1.attn."),
    (r"\.self_attn_layer_norm\.", ".norms.0."),
    (r"\.encoder_attn_layer_norm\.", ".norms.1."),
    (r"(\.encoder\..+)\.final_layer_norm\.", r"\1.norms.1."),
    (r"\.final_layer_norm\.", ".norms.2."),
    (r"\.fc1\.", ".ffns.0.layers.0.0."),
    (r"\.fc2\.", ".ffns.0.layers.1."),
)


@dataclass(frozen=True)
class HubDetr:
    name: HubName
    settings: dict[str, Any]
    """The repository's `config.json`."""

    @classmethod
    def of(cls, source: str) -> Self:
        """Raises unless the repository's `config.json` describes a model that the zoo has."""
        name = HubName.of(source)
        file = name.fetch(name.beside("config.json"))
        settings = parse_json(file) if file else {}
        if fault := _why_not_the_zoos_detr(settings):
            raise OdetError(
                f"Of the models of `transformers`, odet runs DETR with a ResNet, and {fault}.",
                code="checkpoint-mismatch",
                where=source,
                remedy="If these are the weights of an MMDetection model, name its config first.",
            )
        return cls(name, settings)

    @property
    def rows(self) -> dict[int, str]:
        """The class of each trained row of the classifier. COCO leaves 11 of its ids unused."""
        names = {int(row): name for row, name in self.settings["id2label"].items()}
        is_coco = (len(names), names.get(1), names.get(90)) == (_COCO_IDS, "person", "toothbrush")
        unused = _UNUSED_COCO_IDS if is_coco else ()
        return {row: names[row] for row in sorted(names) if row not in unused}

    def overrides(self) -> dict[str, Any]:
        """What makes `ZOO_DETR` this model, with its image processor as the test pipeline."""
        head, settings = "model.bbox_head", self.settings
        classes = list(self.rows.values())
        file = self.name.fetch(self.name.beside("preprocessor_config.json"))
        return {
            "model.backbone.depth": _DEPTHS[_backbone(settings)],
            f"{head}.num_classes": len(classes),
            f"{head}.num_query": settings.get("num_queries", 100),
            f"{head}.transformer.encoder.num_layers": settings.get("encoder_layers", 6),
            f"{head}.transformer.decoder.num_layers": settings.get("decoder_layers", 6),
            "model.test_cfg.max_per_img": settings.get("num_queries", 100),
            "data.test.classes": classes,
            **_pipeline_overrides(parse_json(file) if file else {}),
        }

    def converted(self, weights: Mapping[str, Any], classes: Sequence[str]) -> dict[str, Any]:
        """The zoo's checkpoint. It has the rows of `classes`, if the model knows all of them."""
        import torch

        from odet.storage.checkpoints import CONVERTED

        state = {_renamed(name): value for name, value in weights.items()}
        for query in [name for name in state if ".q_proj." in name]:
            parts = [state.pop(query.replace(".q_proj.", f".{part}_proj.")) for part in "qkv"]
            state[query.replace(".q_proj.", ".in_proj_")] = torch.cat(parts)
        names, rows = list(self.rows.values()), list(self.rows)
        if classes and list(classes) != names and set(classes) <= set(names):
            names, rows = list(classes), [rows[names.index(name)] for name in classes]
        for name in ("bbox_head.fc_cls.weight", "bbox_head.fc_cls.bias"):
            state[name] = state[name][[*rows, -1]]  # The last row is "no object".
        return {"meta": {"CLASSES": tuple(names), CONVERTED: True}, "state_dict": state}


def in_zoo_form(saved: "Checkpoint", classes: Sequence[str] = ()) -> "Checkpoint":
    """The checkpoint as it is, unless it is a DETR of `transformers` from the Hub."""
    if saved.name.startswith(HUB_PREFIX) and f"{CLASSIFIER}.weight" in saved.weights:
        return replace(saved, content=HubDetr.of(saved.name).converted(saved.weights, classes))
    return saved


def _why_not_the_zoos_detr(settings: Mapping[str, Any]) -> str | None:
    if (kind := settings.get("model_type")) != "detr":
        return f"this model's type is {kind!r}" if kind else "no config.json gives this one's type"
    if settings.get("architectures") != ["DetrForObjectDetection"] or "id2label" not in settings:
        return "this one is not a DetrForObjectDetection with named classes"
    if (backbone := _backbone(settings)) not in _DEPTHS:
        return f"this one's backbone is not one of timm's {', '.join(_DEPTHS)}, but {backbone}"
    for key, value in _FIXED_SETTINGS.items():
        if settings.get(key, value) != value:
            return f"only with {key} = {value}, not {settings[key]}"
    return None


def _backbone(settings: Mapping[str, Any]) -> Any:
    return settings.get("backbone") or (settings.get("backbone_config") or {}).get("backbone")


def _pipeline_overrides(processor: Mapping[str, Any]) -> dict[str, Any]:
    size = processor.get("size", 800)
    if not isinstance(size, dict):  # As early releases wrote it.
        size = {"shortest_edge": size, "longest_edge": processor.get("max_size", 1333)}
    keeps_ratio = "height" not in size
    sides = size.values() if keeps_ratio else (size["width"], size["height"])
    steps = "data.test.pipeline.1"
    overrides = {
        f"{steps}.img_scale": tuple(sides) if len(size) > 1 else (1333, *sides),
        f"{steps}.transforms.0.keep_ratio": keeps_ratio,
        f"{steps}.transforms.0.backend": "pillow",  # Unlike OpenCV, it filters when it shrinks.
    }
    for key in ("mean", "std"):
        if values := processor.get(f"image_{key}"):
            overrides[f"{steps}.transforms.2.{key}"] = [255 * value for value in values]
    return overrides


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name
