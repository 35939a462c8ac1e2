import os

import pytest
import torch

from partwise import InputError
from partwise.data import BatchDataset, BatchRequest, create_loader

CPU = torch.device("cpu")
REQUESTS = [BatchRequest([index, index + 1], seed=index) for index in range(0, 10, 2)]


class IndexDataset(BatchDataset):
    """Returns the request as tensors. If `error` is set, the second request raises it."""

    def __init__(self, error=None):
        self.error = error

    def __len__(self):
        return 10

    def __getitem__(self, request):
        if self.error is not None and request == REQUESTS[1]:
            raise self.error
        return {"indices": torch.tensor(request.indices), "seed": request.seed, "process_id": os.getpid()}


@pytest.mark.parametrize("num_workers", [0, 2])
def test_loader_yields_batches_in_request_order(num_workers):
    batches = list(create_loader(IndexDataset(), REQUESTS, CPU, num_workers))

    assert [BatchRequest(batch["indices"].tolist(), batch["seed"]) for batch in batches] == REQUESTS
    assert len({batch["process_id"] for batch in batches} - {os.getpid()}) == num_workers


def test_loader_ignores_num_workers_if_dataset_disables_workers():
    dataset = IndexDataset()
    dataset.use_workers = False

    assert {batch["process_id"] for batch in create_loader(dataset, REQUESTS, CPU, 2)} == {os.getpid()}


@pytest.mark.parametrize("num_workers", [0, 2])
def test_loader_leaves_global_generator_unchanged(num_workers):
    state = torch.get_rng_state()

    list(create_loader(IndexDataset(), REQUESTS, CPU, num_workers))

    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("error", [InputError("a.png: not an image"), FileNotFoundError(2, "No such file", "a.png")])
def test_loader_raises_worker_error_with_unchanged_message(error):
    with pytest.raises(type(error)) as exception_info:
        list(create_loader(IndexDataset(error), REQUESTS, CPU, 2))

    assert str(exception_info.value) == str(error)


@pytest.mark.gpu
def test_loader_pins_worker_batches_for_gpu():
    batches = list(create_loader(IndexDataset(), REQUESTS, torch.device("cuda", 0), 2))

    assert [batch["indices"].is_pinned() for batch in batches] == [True] * len(REQUESTS)
