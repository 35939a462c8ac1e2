"""AdaBoost's sample weights for all categories."""

import torch
from torch import Tensor

MAX_EXACT_SAMPLES = 2**14
# With rounding, the quantized weights of MAX_EXACT_SAMPLES samples sum to at most 2^24, which float32 holds exactly.
QUANTA_PER_SAMPLE = 2**10 - 1


class SampleWeights:
    """Weights proportional to `initial_weights * exp(-label * margin)`, stored as logarithms to prevent underflow.

    Args:
        signed_labels: (C, N) +1, -1, or 0 to ignore a sample.
        initial_weights: (N,) or (C, N) sample weights.

    Attributes:
        signed_labels: (C, N) float64 labels.
        initial_weights: (C, N) weights that sum to 1 in each category, and are 0 for ignored samples.
        quantization_scale: (C, 1) quantized value of a weight of 1.
    """

    def __init__(self, signed_labels: Tensor, initial_weights: Tensor) -> None:
        self.signed_labels = signed_labels.double()
        masked_weights = initial_weights.double() * self.signed_labels.abs()
        total_weights = masked_weights.sum(dim=1, keepdim=True)
        self.initial_weights = masked_weights / total_weights
        self._log_weights = self.initial_weights.log()

        # An integer weight is quantized like that many copies of its sample, as long as the sums remain exact.
        has_integer_weights = torch.equal(initial_weights, initial_weights.round())
        if has_integer_weights and total_weights.max() <= MAX_EXACT_SAMPLES:
            repeat_counts = masked_weights
        else:
            repeat_counts = (masked_weights > 0).double()
        sample_counts = repeat_counts.sum(dim=1, keepdim=True)
        self.quantization_scale = sample_counts.clamp_min(MAX_EXACT_SAMPLES) * QUANTA_PER_SAMPLE
        self._repeat_counts = repeat_counts.clamp_min(1) if repeat_counts.max() > 1 else None

    def get_normalized_weights(self) -> Tensor:
        """Return a new tensor of the current (C, N) weights, which sum to 1 in each category."""
        return self._log_weights.softmax(dim=1)

    def quantize_weights(self, signed_weights: Tensor) -> Tensor:
        """Scale (C, N) normalized `signed_weights` by `quantization_scale`, and round them to integers.

        Their sums are exact in float32, so no split depends on the summation order, and hence on the device, the thread
        count or the chunk size. Above `MAX_EXACT_SAMPLES` samples the scale grows, which preserves the precision of
        each weight instead of that exactness.
        """
        scaled_weights = signed_weights * self.quantization_scale
        if self._repeat_counts is None:
            return scaled_weights.round_()
        return scaled_weights.div_(self._repeat_counts).round_().mul_(self._repeat_counts)

    def update(self, weighted_votes: Tensor) -> None:
        """Reweight the samples with one round's (C, N) `weighted_votes`."""
        self._log_weights.addcmul_(weighted_votes, self.signed_labels, value=-1)

    def apply_power_normalization(self, power: float) -> None:
        """Raise the learned factor of each weight to `power` (No Spare Parts, Equation 6), but not the initial one."""
        log_weights = torch.lerp(self.initial_weights.log(), self._log_weights, power)
        self._log_weights = torch.where(self.initial_weights > 0, log_weights, -torch.inf)

    def compute_error_rates(self, margins: Tensor) -> Tensor:
        """Return the (C,) fractions of the initial weight that (C, N) `margins` misclassify."""
        is_misclassified = margins * self.signed_labels <= 0
        return torch.where(is_misclassified, self.initial_weights, 0).sum(dim=1)
