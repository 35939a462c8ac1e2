"""Part selection for each category separately, without boosting. Candidate indices are on the CPU."""

import math
from collections.abc import Iterable
from itertools import chain, islice, zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from partwise.categorization.candidates.pool import CandidatePool

MAX_ENTROPY_RANK = 50
OVERSAMPLING_FACTOR = 20  # Candidates that are checked for duplicates, for each one that is selected


def _select_round_robin(initial_indices: list[int], rankings: Iterable[list[int]], count: int) -> Tensor:
    """Extend `initial_indices` to `count` unique candidates, taking from each ranking in turn. The result is sorted."""
    interleaved = (index for rank_indices in zip_longest(*rankings) for index in rank_indices if index is not None)
    unique_indices = dict.fromkeys(chain(initial_indices, interleaved))
    return torch.tensor(sorted(islice(unique_indices, count)), dtype=torch.int64)


def extend_selection(pool: CandidatePool, signed_labels: Tensor, selected_indices: Tensor, count: int) -> Tensor:
    """Extend `selected_indices` to `count` candidates with those that best separate one category from the rest.

    Candidates are ranked by the standardized difference between their mean positive and mean negative response.

    Args:
        pool: The candidates.
        signed_labels: (N, C) labels on the pool's device.
        selected_indices: The candidates to keep.
        count: The size of the result, unless the pool is smaller or the selection is already larger.
    """
    if len(selected_indices) >= count:
        return selected_indices
    positive_weights = F.normalize((signed_labels > 0).float(), p=1, dim=0)
    negative_weights = F.normalize((signed_labels < 0).float(), p=1, dim=0)
    contrast = positive_weights - negative_weights
    separations = [
        responses @ contrast / responses.std(dim=1, keepdim=True).clamp_min(1e-6)
        for responses in pool.iterate_response_chunks()
    ]
    rankings = torch.cat(separations).topk(min(count, len(pool)), dim=0).indices.T.tolist()
    return _select_round_robin(selected_indices.tolist(), rankings, count)


def compute_entropy_areas(responses: Tensor, signed_labels: Tensor) -> Tensor:
    """Return the (P,) mean over r of the label entropy of each candidate's r highest-responding images.

    Args:
        responses: (P, N).
        signed_labels: (N, C).
    """
    label_distributions = F.normalize((signed_labels > 0).float(), p=1, dim=1)
    top_images = responses.topk(min(MAX_ENTROPY_RANK, len(signed_labels) // 2)).indices
    cumulative_counts = label_distributions[top_images].cumsum(dim=1)
    entropies = torch.special.entr(F.normalize(cumulative_counts, p=1, dim=2)).sum(dim=2)
    return entropies.mean(dim=1)


def _demote_duplicates(pool: CandidatePool, ranking: Tensor, max_similarity: float) -> list[int]:
    """Move candidates to the end of `ranking` if their cosine similarity to a better one exceeds `max_similarity`."""
    sorted_indices, sort_order = ranking.sort()
    directions = F.normalize(pool.load_detectors(sorted_indices).cpu())[sort_order.argsort()]
    distinct_ranks: list[int] = []
    duplicate_ranks: list[int] = []
    for rank, direction in enumerate(directions):
        if (directions[distinct_ranks] @ direction > max_similarity).any():
            duplicate_ranks.append(rank)
        else:
            distinct_ranks.append(rank)
    return ranking[distinct_ranks + duplicate_ranks].tolist()


def select_by_entropy(pool: CandidatePool, signed_labels: Tensor, count: int, max_similarity: float) -> Tensor:
    """Select `count` candidates: each category's lowest in entropy, without near-duplicates (Juneja et al., 2013)."""
    areas = [compute_entropy_areas(responses, signed_labels) for responses in pool.iterate_response_chunks()]
    ranking = torch.cat(areas).cpu().argsort(stable=True)
    source_indices = torch.from_numpy(pool.candidates.sample_indices)[ranking]
    shortlist_size = OVERSAMPLING_FACTOR * math.ceil(count / signed_labels.shape[1])
    category_rankings = []
    for category_labels in signed_labels.cpu().T:
        shortlist = ranking[category_labels[source_indices] > 0][:shortlist_size]
        category_rankings.append(_demote_duplicates(pool, shortlist, max_similarity))
    return _select_round_robin([], category_rankings, count)
