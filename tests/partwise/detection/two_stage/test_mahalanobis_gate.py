import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis

from partwise.detection.two_stage.mahalanobis_gate import RIDGE, MahalanobisGate


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mahalanobis_gate_rejects_outliers_by_scipy_distance(device):
    mixing_matrix = torch.randn(3, 12)
    feature_maps = (torch.randn(80, 6, 6, 3) @ mixing_matrix + 0.3 * torch.randn(80, 6, 6, 12)).to(device)
    outliers = torch.randn(20, 6, 6, 12)
    gate = MahalanobisGate(12).to(device)

    gate.fit(list(feature_maps[:60]), [torch.ones(6, 6, dtype=torch.bool, device=device)] * 60)

    assert (gate(gate.standardize(feature_maps[60:])) > 0.5).float().mean() > 0.95
    assert (gate(outliers.to(device)) > 0.5).float().mean() < 0.05
    fitted_cells = gate.standardize(feature_maps[:45]).flatten(0, 2).cpu()
    precision_matrix = np.linalg.inv(np.cov(fitted_cells.T) + RIDGE * np.eye(12))
    expected = mahalanobis(outliers[0, 0, 0], np.zeros(12), precision_matrix)
    assert (outliers[0, 0, 0] @ gate.whitening.cpu()).norm().item() == pytest.approx(expected, rel=0.01)
