"""Cumulative histograms as a matrix product on a GPU's tensor cores, read directly from the uint8 bins.

The weight above a threshold is `(bins > threshold) @ weights`. The weights are integers, so each can be split into four
int8 digits, for which the product is exact. A GPU therefore finds the same splits as a CPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boosting.binning.matrix import SAMPLE_ALIGNMENT, BinnedMatrix, get_aligned_sample_count
from boosting.growers.histograms import HistogramBlock
from boosting.hardware import get_shared_memory_bytes

DIGITS_PER_WEIGHT = 4  # The kernels use this value as a literal.
TILE_SPLITS = 256  # Candidate splits, which are (column, threshold) pairs, in one tile.
TILE_NODES = 32
DIGIT_TILE_SAMPLES = 1024
NUM_WARPS = 8
MAX_PIPELINE_STAGES = 3

# Computes a > b for the four bytes of a register at once, as the carry out of a + ~b. Triton compares them one by one.
PACKED_GREATER_THAN_PTX = tl.constexpr("""{
    .reg .b32 flipped, low, sum;
    not.b32 flipped, $2;
    and.b32 low, flipped, 0x7f7f7f7f;
    and.b32 sum, $1, 0x7f7f7f7f;
    add.u32 sum, sum, low;
    lop3.b32 sum, $1, flipped, sum, 0xe8;  // The majority of each bit
    shr.u32 sum, sum, 7;
    and.b32 $0, sum, 0x01010101;
}""")


@triton.jit(do_not_specialize=["num_samples"])
def _split_digits_kernel(  # type: ignore[no-untyped-def]
    weights_pointer, table_pointer, num_samples, row_length, TILE_SAMPLES: tl.constexpr
):
    """Write each weight as four base-256 digits in [-128, 127], least significant first, one table row per digit."""
    node_index = tl.program_id(1).to(tl.int64)
    sample_indices = tl.program_id(0) * TILE_SAMPLES + tl.arange(0, TILE_SAMPLES)
    weight_pointers = weights_pointer + node_index * num_samples + sample_indices
    weights = tl.load(weight_pointers, sample_indices < num_samples, 0).to(tl.int32)

    digit_indices = tl.arange(0, 4)[:, None]
    # The addition carries one into the next byte wherever a digit will be negative, and the XOR restores the digit.
    digits = ((weights + 0x808080) ^ 0x808080)[None, :] >> (8 * digit_indices)
    digit_pointers = table_pointer + (4 * node_index + digit_indices) * row_length + sample_indices
    tl.store(digit_pointers, digits.to(tl.int8), sample_indices < row_length)


@triton.jit(do_not_specialize=["num_splits", "num_thresholds", "num_nodes"])
def _cumulative_histogram_kernel(  # type: ignore[no-untyped-def]
    bins_pointer,
    row_indices_pointer,
    table_pointer,
    initial_sums_pointer,
    output_pointer,
    num_splits,
    num_thresholds,
    num_nodes,
    row_length,
    TILE_SPLITS: tl.constexpr,
    TILE_NODES: tl.constexpr,
    TILE_SAMPLES: tl.constexpr,
):
    """Compute one (TILE_SPLITS, TILE_NODES) tile of the (num_splits, num_nodes) output."""
    split_indices = tl.program_id(0) * TILE_SPLITS + tl.arange(0, TILE_SPLITS)
    node_indices = tl.program_id(1) * TILE_NODES + tl.arange(0, TILE_NODES)
    table_rows = tl.program_id(1) * 4 * TILE_NODES + tl.arange(0, 4 * TILE_NODES)
    table_rows = tl.minimum(table_rows, 4 * num_nodes - 1).to(tl.int64)  # Clamping avoids a mask in the loop.
    thresholds = (num_thresholds - 1 - split_indices % num_thresholds).to(tl.uint8)[:, None]
    bin_rows = tl.load(row_indices_pointer + split_indices // num_thresholds, split_indices < num_splits, 0)
    bin_pointers = bins_pointer + (bin_rows[:, None] * row_length + tl.arange(0, TILE_SAMPLES))
    digit_pointers = table_pointer + (table_rows * row_length + tl.arange(0, TILE_SAMPLES)[:, None])

    digit_sums = tl.zeros((TILE_SPLITS, 4 * TILE_NODES), tl.int32)
    for first_sample in range(0, row_length, TILE_SAMPLES):
        bins = tl.load(bin_pointers + first_sample)
        is_above = tl.inline_asm_elementwise(PACKED_GREATER_THAN_PTX, "=r,r,r", [bins, thresholds], tl.int8, True, 4)
        digit_sums = tl.dot(is_above, tl.load(digit_pointers + first_sample), digit_sums, out_dtype=tl.int32)

    weight_sums = tl.sum(digit_sums.reshape(TILE_SPLITS, TILE_NODES, 4) << (8 * tl.arange(0, 4)), 2)
    output_mask = (split_indices < num_splits)[:, None] & (node_indices < num_nodes)
    output = weight_sums.to(tl.float32) + tl.load(initial_sums_pointer + node_indices, node_indices < num_nodes)
    tl.store(output_pointer + split_indices[:, None] * num_nodes + node_indices, output, output_mask)


class TritonHistogramBlock(HistogramBlock):
    """Computes histograms with a Triton kernel. It needs no memory of its own if the matrix is stored on the GPU."""

    def __init__(self, matrix: BinnedMatrix, column_indices: Tensor) -> None:
        super().__init__(matrix, column_indices)
        self._bins, self._row_indices = matrix.get_aligned_bins(column_indices)

    @staticmethod
    def create_weight_table(node_weights: Tensor) -> Tensor:
        """Return the (4 K, aligned N) int8 digits of (K, N) `node_weights`."""
        num_nodes, num_samples = node_weights.shape
        row_length = get_aligned_sample_count(num_samples)
        weight_table = node_weights.new_empty(DIGITS_PER_WEIGHT * num_nodes, row_length, dtype=torch.int8)
        grid = (triton.cdiv(num_samples, DIGIT_TILE_SAMPLES), num_nodes)
        with torch.cuda.device(node_weights.device):
            _split_digits_kernel[grid](
                node_weights.contiguous(),
                weight_table,
                num_samples,
                row_length,
                DIGIT_TILE_SAMPLES,
                enable_fp_fusion=False,
            )
        return weight_table

    def compute_cumulative_histograms(self, weight_table: Tensor, initial_sums: Tensor) -> Tensor:
        num_nodes = len(initial_sums)
        num_columns = len(self.column_indices)
        num_splits = num_columns * self.num_thresholds
        sums = initial_sums.new_empty(num_columns, self.num_thresholds, num_nodes)

        bytes_per_stage = SAMPLE_ALIGNMENT * (TILE_SPLITS + DIGITS_PER_WEIGHT * TILE_NODES)
        num_stages = min(MAX_PIPELINE_STAGES, get_shared_memory_bytes(sums.device) // bytes_per_stage)
        grid = (triton.cdiv(num_splits, TILE_SPLITS), triton.cdiv(num_nodes, TILE_NODES))
        with torch.cuda.device(sums.device):
            _cumulative_histogram_kernel[grid](
                self._bins,
                self._row_indices,
                weight_table,
                initial_sums,
                sums,
                num_splits,
                self.num_thresholds,
                num_nodes,
                weight_table.shape[1],
                TILE_SPLITS,
                TILE_NODES,
                SAMPLE_ALIGNMENT,
                num_warps=NUM_WARPS,
                num_stages=num_stages,
                enable_fp_fusion=False,  # Triton warns unless this option is given.
            )
        return sums.transpose(0, 1)
