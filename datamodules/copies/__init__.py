"""Recognition of the files that derive from one image, so that they stay in one split."""

from datamodules.copies.grouping import find_copy_groups
from datamodules.copies.leaks import TrainingImages, remove_leaks, remove_training_images

__all__ = ["TrainingImages", "find_copy_groups", "remove_leaks", "remove_training_images"]
