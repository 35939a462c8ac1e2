"""Conversion between a categorizer and the JSON values that describe its architecture."""

from dataclasses import asdict

from partwise.categorization.categorizer import Categorizer
from partwise.categorization.heads import TRAINED_HEADS, UntrainedHead
from partwise.categorization.part_bank import PartBank, PartSource
from partwise.categorization.representation.representation import RepresentationConfig
from partwise.saving.backbones import Spec, build_backbone, get_backbone_spec

# Each key is a prefix of state keys, and the first one that matches is replaced.
FORMAT_1_STATE_KEYS: dict[str, str] = {
    "representation.features.fisher.center": "representation.extractor.fisher.pca_mean",
    "representation.features.fisher.axes": "representation.extractor.fisher.pca_components",
    "representation.features.fisher.shares": "representation.extractor.fisher.mixture_weights",
    "representation.features.fisher.spreads": "representation.extractor.fisher.standard_deviations",
    "representation.features.": "representation.extractor.",
    "parts.mean": "parts.background_mean",
    "parts.usual": "parts.mean_response",
    "parts.jpegs": "parts.thumbnail_bytes",
    "parts.jpeg_bounds": "parts.thumbnail_offsets",
    "head.whole_mean": "head.global_mean",
    "head.whole_weight": "head.global_weight",
    "head.floor": "head.min_response",
}
FORMAT_1_HEAD_KINDS = {None: "untrained", "Trees": "boosted_trees", "Weights": "linear"}
FORMAT_1_PART_FIELDS = {"agreement": "object_overlap", "object": "object_category"}


def get_categorizer_spec(model: Categorizer) -> Spec:
    return {
        "kind": "categorizer",
        "backbone": None if model.backbone is None else get_backbone_spec(model.backbone),
        "representation": asdict(model.config),
        "categories": model.categories,
        "multi_label": model.multi_label,
        "head": model.head.kind,
        "parts": [origin._asdict() for origin in model.parts.sources],
    }


def build_categorizer(spec: Spec) -> Categorizer:
    """Build a categorizer whose parts and head have empty buffers, which `load_state_dict` resizes."""
    backbone = None if spec["backbone"] is None else build_backbone(spec["backbone"])
    config = RepresentationConfig(**spec["representation"])
    model = Categorizer(backbone, config, spec["categories"], spec["multi_label"])
    model.parts = PartBank([PartSource(**fields) for fields in spec["parts"]])
    if spec["head"] != UntrainedHead.kind:
        model.head = TRAINED_HEADS[spec["head"]]()
    return model


def migrate_format_1_spec(spec: Spec) -> Spec:
    migrated_spec = dict(spec)
    migrated_spec["representation"] = migrated_spec.pop("stages")
    migrated_spec["head"] = FORMAT_1_HEAD_KINDS[spec["head"]]
    migrated_spec["parts"] = [
        {FORMAT_1_PART_FIELDS.get(name, name): value for name, value in fields.items()} for fields in spec["parts"]
    ]
    return migrated_spec
