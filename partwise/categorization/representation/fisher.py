"""The improved Fisher vector of Sánchez et al. (2013)."""

import math
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

MAX_EM_ITERATIONS = 25


class FisherVector(nn.Module):
    """Encodes descriptors as the gradient of their log-likelihood under a mixture of diagonal Gaussians.

    Args:
        descriptor_dim: The length of a descriptor.
        num_components: The number of principal components to which descriptors are reduced.
        num_gaussians: K, the number of Gaussians in the mixture.
    """

    pca_mean: Tensor
    pca_components: Tensor
    mixture_weights: Tensor
    means: Tensor
    standard_deviations: Tensor

    def __init__(self, descriptor_dim: int, num_components: int = 48, num_gaussians: int = 64) -> None:
        super().__init__()
        self.output_dim = 2 * num_gaussians * num_components
        self.register_buffer("pca_mean", torch.ones(descriptor_dim))
        self.register_buffer("pca_components", torch.ones(descriptor_dim, num_components))
        self.register_buffer("mixture_weights", torch.ones(num_gaussians))
        self.register_buffer("means", torch.ones(num_gaussians, num_components))
        self.register_buffer("standard_deviations", torch.ones(num_gaussians, num_components))

    def fit(self, descriptors: NDArray[np.float32]) -> None:
        """Fit the PCA and the mixture to (M, descriptor_dim) descriptors."""
        # Prediction does not need scikit-learn, which is slow to import.
        from sklearn.decomposition import PCA
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        num_gaussians, num_components = self.means.shape
        pca = PCA(num_components, random_state=0)
        mixture = GaussianMixture(
            num_gaussians, covariance_type="diag", max_iter=MAX_EM_ITERATIONS, reg_covar=1e-4, random_state=0
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture.fit(pca.fit_transform(descriptors.astype(np.float64)))

        fitted_arrays = {
            "pca_mean": pca.mean_,
            "pca_components": pca.components_.T,
            "mixture_weights": mixture.weights_,
            "means": mixture.means_,
            "standard_deviations": np.sqrt(mixture.covariances_),
        }
        self.load_state_dict({name: torch.from_numpy(array.copy()) for name, array in fitted_arrays.items()})

    def forward(self, descriptors: Tensor) -> Tensor:
        """Return the (output_dim,) power- and L2-normalized Fisher vector of (M, descriptor_dim) descriptors."""
        points = (descriptors - self.pca_mean) @ self.pca_components
        precisions = self.standard_deviations**-2

        # The squared Mahalanobis distance is expanded, so that no (M, K, num_components) tensor is needed.
        point_terms = points.square() @ precisions.T - 2 * points @ (self.means * precisions).T
        mean_terms = (self.means.square() * precisions).sum(dim=1)
        log_priors = self.mixture_weights.log() - self.standard_deviations.log().sum(dim=1) - mean_terms / 2
        posteriors = (log_priors - point_terms / 2).softmax(dim=1).T  # (K, M)

        counts = posteriors.sum(dim=1, keepdim=True)
        first_moments = posteriors @ points
        second_moments = posteriors @ points.square()
        central_moments = second_moments - 2 * self.means * first_moments + counts * self.means.square()
        mean_gradients = (first_moments - counts * self.means) / self.standard_deviations
        deviation_gradients = (central_moments * precisions - counts) / math.sqrt(2)

        gradients = torch.cat([mean_gradients, deviation_gradients], dim=1)
        vector = (gradients / self.mixture_weights.sqrt()[:, None]).flatten()
        return F.normalize(vector.sign() * vector.abs().sqrt(), dim=0)
