import numpy as np
import torch
from scipy.special import expit

from partwise.detection.two_stage.calibration import Calibration


def test_calibration_recovers_true_positive_probability():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.01, 1, 5000)
    probabilities = expit(9 * scores - 6)
    calibration = Calibration()
    calibration.fit(scores, rng.random(5000) < probabilities)
    np.testing.assert_allclose(calibration(torch.from_numpy(scores)), probabilities, atol=0.05)
