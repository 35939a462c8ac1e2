"""CUDA graph capture. A boosting round consists of many small kernels, whose launch overhead exceeds their run time."""

from collections.abc import Callable

import torch

WARMUP_CALL_COUNT = 6  # A capture costs as much as several eager calls, so only repeated work is captured.


class CudaGraphRunner[Result]:
    """Runs a function eagerly, and as a CUDA graph after `WARMUP_CALL_COUNT` consecutive calls with the same key."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._key: object = None
        self._call_count = 0
        self._capture: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self, key: object, function: Callable[[], Result]) -> Result:
        """Return the result of `function`. The next call may overwrite its tensors.

        Functions with equal `key` must read the same tensors, whose values may change, and must not synchronize with
        the host.
        """
        if key != self._key:
            self._key = key
            self._call_count = 0
            self._capture = None
        self._call_count += 1
        if self._call_count <= WARMUP_CALL_COUNT:
            return function()

        with torch.cuda.device(self.device):
            if self._capture is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                    result = function()
                self._capture = (graph, result)
            graph, result = self._capture
            graph.replay()
        return result
