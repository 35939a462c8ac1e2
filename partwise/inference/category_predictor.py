"""The predictor of a categorizer."""

import torch

from partwise.categorization.categorizer import Categorizer
from partwise.categorization.part_bank import PartBank
from partwise.categorization.representation.resizing import image_to_tensor
from partwise.inference.batching import ImageBatch
from partwise.inference.category_prediction import Prediction, create_predictions
from partwise.inference.predictor import Predictor


class CategoryPredictor(Predictor[Categorizer, Prediction]):
    """Returns one `Prediction` for each image."""

    can_explain = True

    @property
    def categories(self) -> list[str]:
        return self.model.categories

    @property
    def parts(self) -> PartBank:
        return self.model.parts

    @torch.no_grad()
    def predict_batch(self, batch: ImageBatch) -> list[Prediction]:
        device = self.device
        images = [image_to_tensor(load_image()).to(device) for load_image in batch.loaders]
        return create_predictions(self.model, self.model(images), batch.reloaders)
