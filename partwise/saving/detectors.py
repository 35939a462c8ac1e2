"""The saved description of a part detector or a ScaleNet."""

from dataclasses import asdict

from partwise.detection.base import PartDetector
from partwise.detection.deepvoting.detector import DeepVotingDetector
from partwise.detection.deepvoting.scale import ScaleModel
from partwise.detection.faster_rcnn.detector import FasterRCNNDetector
from partwise.detection.faster_rcnn.network import FasterRCNNConfig
from partwise.detection.two_stage.detector import TwoStageConfig, TwoStageDetector
from partwise.detection.two_stage.geometry import CropGeometry
from partwise.detection.voting_detector import VotingConfig
from partwise.saving.backbones import Spec, build_backbone, get_backbone_spec

FORMAT_1_KINDS = {"detector": "deepvoting", "zoom": "two_stage", "rcnn": "faster_rcnn", "scale": "scale"}
FORMAT_1_STATE_KEYS = {
    "familiarity.gain": "outlier_gate.inverse_std",
    "familiarity.limit": "outlier_gate.threshold",
    "familiarity.": "outlier_gate.",
    "locator.guess.": "locator.output.",
    "head.near_regression.": "head.local_regression.",
    "head.voting.tops": "head.voting.max_activations",
    "head.guess.": "head.output.",
    "scale.head.guess.": "scale.head.output.",
}


def get_detector_spec(model: PartDetector | ScaleModel) -> Spec:
    if isinstance(model, ScaleModel):
        return {"kind": "scale", "backbone": get_backbone_spec(model.backbone), "head": model.head_type}

    parts = [{"name": name, "id": category_id} for name, category_id in model.parts.items()]
    if isinstance(model, FasterRCNNDetector):
        return {"kind": "faster_rcnn", "parts": parts, "config": asdict(model.config)}

    assert isinstance(model, TwoStageDetector | DeepVotingDetector)
    spec = {"parts": parts, "config": asdict(model.config), "backbone": get_backbone_spec(model.backbone)}
    if isinstance(model, TwoStageDetector):
        return {"kind": "two_stage", **spec, "geometry": model.geometry._asdict()}
    scale_backbone = None if model.scale.backbone is model.backbone else get_backbone_spec(model.scale.backbone)
    scale = {"head": model.scale.head_type, "backbone": scale_backbone}
    return {"kind": "deepvoting", **spec, "voting": model.voting_type, "scale": scale}


def build_detector(spec: Spec) -> PartDetector | ScaleModel:
    if spec["kind"] == "scale":
        return ScaleModel(build_backbone(spec["backbone"]), spec["head"])

    parts = {part["name"]: part["id"] for part in spec["parts"]}
    if spec["kind"] == "faster_rcnn":
        return FasterRCNNDetector(parts, FasterRCNNConfig(**spec["config"]))

    backbone = build_backbone(spec["backbone"])
    if spec["kind"] == "two_stage":
        return TwoStageDetector(backbone, parts, TwoStageConfig(**spec["config"]), CropGeometry(**spec["geometry"]))
    scale_spec = spec["scale"]
    scale_backbone = backbone if scale_spec["backbone"] is None else build_backbone(scale_spec["backbone"])
    scale = ScaleModel(scale_backbone, scale_spec["head"])
    return DeepVotingDetector(backbone, scale, parts, VotingConfig(**spec["config"]), spec["voting"])


def migrate_format_1_spec(spec: Spec) -> Spec:
    migrated = {"voting": "learned", **spec, "kind": FORMAT_1_KINDS[spec["kind"]], "config": spec.get("settings")}
    if "framing" in spec:
        framing = spec["framing"]
        migrated["geometry"] = CropGeometry(framing["overview_cells"], framing["columns"], framing["rows"])._asdict()
    return migrated
