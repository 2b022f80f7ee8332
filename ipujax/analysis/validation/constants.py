"""The timing model's fitted constants: what each means, and where its fit starts."""

from typing import NamedTuple


class Constant(NamedTuple):
    start: float  # from PopLibs where it has an estimate, and otherwise a round guess
    trust: float  # how strongly the fit is drawn back to it
    meaning: str
    table: str | None = None  # the table of operations that measures it directly


SPARSE_TABLE, _INDEXING_TABLE = "sparse_matmul", "gather_scatter"
CONSTANTS = {
    "product_cycles": Constant(340, 1, "fixed cycles of a product, beyond launching its kernel"),
    "convolution_cycles": Constant(600, 1, "further cycles of a convolution"),
    "float32_block_cycles": Constant(18, 0.3, "further cycles for each block of float32 weights"),
    "sparse_block_cycles": Constant(
        60, 0.1, "cycles to start the matrix unit on a block of a sparse product", SPARSE_TABLE
    ),
    "sparse_slot_cycles": Constant(
        1, 0.1, "cycles to multiply a vector by an element of a sparse product", SPARSE_TABLE
    ),
    "rearrange_element_cycles": Constant(1.25, 10, "cycles to copy an element into another order"),
    "send_byte_cycles": Constant(0.1, 0.1, "cycles that an exchange lasts longer for each byte a tile sends"),
    "index_scan_cycles": Constant(
        1, 0.1, "cycles for each slot counted in looking at an index", _INDEXING_TABLE
    ),
    "index_word_cycles": Constant(
        1, 0.1, "cycles for each slot counted in serving an index", _INDEXING_TABLE
    ),
    "gather_cycles": Constant(600, 0.1, "fixed cycles of a gather", _INDEXING_TABLE),
    "split_gather_cycles": Constant(
        2000, 0.1, "further cycles of a gather whose rows lie on several tiles", _INDEXING_TABLE
    ),
    "scatter_cycles": Constant(2000, 0.1, "fixed cycles of a scatter", _INDEXING_TABLE),
    "scatter_word_cycles": Constant(
        3, 0.1, "cycles to prepare and store each 4 bytes of a scatter's result", _INDEXING_TABLE
    ),
    "ipu_streaming_bytes_per_second": Constant(
        7e9, 1, "the rate at which an IPU's kernels use Streaming Memory"
    ),
    "ipu_copy_bytes_per_second": Constant(7e9, 1, "the rate at which an IPU loads or stores whole tensors"),
    "host_call_seconds": Constant(6e-4, 30, "seconds for each call of a pipeline or training step"),
    "ipu_sync_seconds": Constant(2e-6, 0.3, "seconds that each further machine adds to a sync"),
    "streaming_copy_seconds": Constant(1e-5, 1, "seconds to start a copy to or from Streaming Memory"),
}
