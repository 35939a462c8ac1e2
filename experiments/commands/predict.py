"""`partwise predict`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from experiments.commands import prediction_inputs
from experiments.commands.prediction_inputs import InputImage
from partwise import saving
from partwise.errors import InputError
from partwise.inference.batching import ImageBatch, map_image_batches
from partwise.inference.category_predictor import CategoryPredictor
from partwise.inference.detection_predictor import DetectionPredictor
from partwise.inference.predictor import Predictor
from partwise.io.coco import CocoRecord
from partwise.io.images import VISUALIZATION_SUFFIX
from partwise.io.output_directory import OutputDirectory
from partwise.io.outputs import PREDICTIONS_FILE_NAME, has_signature
from partwise.runtime.progress import show_progress
from partwise.runtime.threads import map_in_threads
from partwise.scenes.keypoints import expand_keypoints
from partwise.visualization.detections import draw_detections
from partwise.visualization.explanations import draw_labels, stack_images

VISUALIZATION_DIRECTORY_NAME = "pictures"
# Limits for the visualization of one image
MIN_DRAWN_CATEGORIES = 3
MAX_DRAWN_CATEGORIES = 6
MAX_DRAWN_EXPLANATIONS = 24


class PredictionCounts(NamedTuple):
    """The numbers of images that have predictions, and that were omitted with an error."""

    predicted: int
    invalid: int


def _get_visualization_path(output: OutputDirectory, image: InputImage) -> Path:
    return output.root / VISUALIZATION_DIRECTORY_NAME / f"{image.relative_path}{VISUALIZATION_SUFFIX}"


@dataclass(frozen=True)
class PredictionWriter:
    """Converts a predictor's results into the records of `predictions.json`, and writes their visualizations.

    Attributes:
        predictor: The loaded model.
        images: The inputs, in order.
        category_ids: The id of each part whose detections are recorded. It is empty unless the model is a detector.
        output: Receives the visualizations.
        write_visualizations: False to draw nothing.
        threshold: The minimum confidence of a detection that is drawn or explained.
        explain: Whether records and visualizations include explanations.
    """

    predictor: Predictor[Any, Any]
    images: Sequence[InputImage]
    category_ids: Mapping[str, int | str]
    output: OutputDirectory
    write_visualizations: bool
    threshold: float | None
    explain: bool

    def _save_visualization(self, panels: Sequence[Image.Image], image_index: int) -> None:
        visualization = stack_images(panels) if len(panels) > 1 else panels[0]
        path = _get_visualization_path(self.output, self.images[image_index])
        with self.output.write_file(path, durable=False) as temporary_path:
            visualization.save(temporary_path, quality=90)

    def _format_detections(self, detections: Any, image: Image.Image, image_index: int) -> list[CocoRecord]:
        part_ids = self.predictor.model.parts
        source = self.images[image_index]
        records: list[CocoRecord] = detections.to_coco(source.image_id, source.file_name, part_ids | self.category_ids)
        explained_count = len(detections.above(self.threshold)) if self.explain else 0
        explanations = [detections.explain(detection_index) for detection_index in range(explained_count)]
        for record, explanation in zip(records, explanations, strict=False):
            record["explanation"] = explanation.to_dict()
        if self.write_visualizations:
            panels = [draw_detections(image, detections, list(part_ids), self.threshold)]
            panels += [explanation.figure(image=image) for explanation in explanations[:MAX_DRAWN_EXPLANATIONS]]
            self._save_visualization(panels, image_index)
        return [record for record in records if record["label"] in self.category_ids]

    def _format_categories(self, prediction: Any, image: Image.Image, image_index: int) -> list[CocoRecord]:
        record = prediction.to_row(self.images[image_index].file_name)
        labels = prediction.labels or [prediction.label]
        explanations = []
        if self.explain:
            explanations = [prediction.explain(label) for label in labels]
            record["explanations"] = [explanation.to_dict() for explanation in explanations]
        if self.write_visualizations:
            panels = [explanation.figure(image=image) for explanation in explanations[:MAX_DRAWN_CATEGORIES]]
            if not panels:
                drawn_count = min(max(len(labels), MIN_DRAWN_CATEGORIES), MAX_DRAWN_CATEGORIES)
                ranked_scores = sorted(prediction.scores.items(), key=lambda item: item[1], reverse=True)
                panels = [draw_labels(image, dict(ranked_scores[:drawn_count]))]
            self._save_visualization(panels, image_index)
        return [record]

    def process_batch(self, batch: ImageBatch) -> list[list[CocoRecord]]:
        """Predict on `batch`, write its visualizations, and return the records of each image."""
        results = self.predictor.predict_batch(batch)

        def format_result(batch_index: int) -> list[CocoRecord]:
            result = results[batch_index]
            image_index = batch.start + batch_index
            if isinstance(self.predictor, CategoryPredictor):
                return self._format_categories(result, batch.loaders[batch_index](), image_index)
            if isinstance(self.predictor, DetectionPredictor):
                return self._format_detections(result, batch.loaders[batch_index](), image_index)
            return [{"file_name": self.images[image_index].file_name, "object_size": result}]

        return map_in_threads(format_result, range(len(results)))


def _write_records(output: OutputDirectory, records: Iterable[CocoRecord]) -> None:
    """Stream a JSON list with one record per line, so that memory does not grow with the number of records."""
    path = output.root / PREDICTIONS_FILE_NAME
    with output.write_file(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write("[")
        separator = "\n"
        for record in records:
            file.write(separator + json.dumps(record))
            separator = ",\n"
        file.write("\n]\n")


def _open_output_directory(path: Path, images: Sequence[InputImage], write_visualizations: bool) -> OutputDirectory:
    """Return the output directory, after checking that no file of the user has the name of an output."""
    output = OutputDirectory(path, "predict")
    predictions_path = path / PREDICTIONS_FILE_NAME
    if not output.has_recorded_files and has_signature(predictions_path, "predict"):  # Version 0.1.0 kept no manifest.
        visualization_paths = (path / VISUALIZATION_DIRECTORY_NAME).rglob(f"*{VISUALIZATION_SUFFIX}")
        output.adopt_files([predictions_path, *visualization_paths])
    output.check_paths([predictions_path])
    if write_visualizations:
        output.check_paths(_get_visualization_path(output, image) for image in images)
    return output


def predict_images(
    model_path: Path,
    input_paths: Sequence[Path],
    output_directory: Path,
    write_visualizations: bool = True,
    threshold: float | None = None,
    device: str | None = None,
    explain: bool = False,
    annotations_path: Path | None = None,
) -> PredictionCounts:
    """Write `predictions.json` and `pictures/` into `output_directory`. Invalid images are logged and omitted.

    With `annotations_path`, a COCO file, a detector's records get its ids and cover only its images and categories.
    """
    images = prediction_inputs.collect_images(input_paths)
    predictor = saving.load(model_path, device)
    if explain and not predictor.can_explain:
        raise InputError(f"--explain is for voting detectors and categorizers, and {model_path} holds neither")
    category_ids = predictor.parts if isinstance(predictor, DetectionPredictor) else {}
    if annotations_path is not None:
        if not isinstance(predictor, DetectionPredictor):
            raise InputError(f"--annotations is for part detectors, and {model_path} holds none; omit that option")
        coco_file = expand_keypoints(prediction_inputs.read_annotation_file(annotations_path), predictor.parts)
        category_ids = prediction_inputs.get_category_ids(predictor.parts, coco_file, model_path)
        images = prediction_inputs.select_annotated_images(images, coco_file)

    output = _open_output_directory(output_directory, images, write_visualizations)
    valid_images = prediction_inputs.select_valid_images(images)
    if not valid_images:
        raise InputError("every image has an error, so nothing was written")

    writer = PredictionWriter(predictor, valid_images, category_ids, output, write_visualizations, threshold, explain)
    image_paths = [image.path for image in valid_images]
    records_by_batch = map_image_batches(writer.process_batch, image_paths, predictor.device)
    records_by_image = show_progress(chain.from_iterable(records_by_batch), "Predicting", len(image_paths))
    _write_records(output, chain.from_iterable(records_by_image))
    return PredictionCounts(len(valid_images), len(images) - len(valid_images))
