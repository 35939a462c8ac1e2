import numpy as np
import pytest
import torch

from partwise.detection.targets import PartAnnotations


@pytest.fixture
def training_crops():
    """Noisy activation maps and their annotations.

    Concept 2 is active on part 0, concept 5 two cells to its left, and concept 7 on part 1.
    """
    torch.manual_seed(0)
    activation_maps = []
    annotations = []
    for _ in range(60):
        activations = torch.rand(14, 16, 10) * (torch.rand(14, 16, 10) < 0.1)
        centers = torch.randint(3, 12, (2, 2)).numpy()
        for (column, row), concept in ((centers[0], 2), (centers[0] - (2, 0), 5), (centers[1], 7)):
            activations[row, column, concept] = 1 + torch.rand(())
        activation_maps.append(activations)
        annotations.append(PartAnnotations(np.hstack([centers - 1.0, centers + 2.0]), np.arange(2), np.zeros(2, bool)))
    return activation_maps, annotations
