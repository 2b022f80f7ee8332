"""Describe other accelerators by the few figures that `ipujax.seconds_on` needs.

Marks are those of presets.yaml. Six of the A100's are [fitted] by `ipujax calibrate`, to the float16
measurements of Hosseini, Simini and Vishwanath (github.com/ryienh/gnn-ops-benchmark). Nothing of the
RDU's is calibrated, and most of it is unpublished.
"""

from typing import NamedTuple


class Device(NamedTuple):
    """A device has peak rates, and defaults that say how far real kernels fall short of them."""

    name: str
    half_flops_per_second: float  # products of 16-bit and narrower numbers
    single_flops_per_second: float  # products of wider ones
    vector_flops_per_second: float  # all other arithmetic
    off_chip_bytes_per_second: float
    launch_seconds: float
    dataflow: bool  # whether a whole graph can run as one pipeline, with its intermediates on the chip

    wave_elements: int = 1  # of a product's result, that the chip computes at once
    sector_bytes: int = 1  # the least that memory gives
    product_efficiency: float = 1.0  # share of the peak that a large, aligned product reaches
    narrow_load_cost: float = 0.0  # share of a product's time for each further load that 16 bytes take
    dispatch_seconds: float = 0.0  # beside the launch, for each kernel that is called on its own
    gather_element_seconds: float = 0.0  # working out one element's address
    scatter_element_seconds: float = 0.0  # the same, and an atomic update
    lone_scatter_element_seconds: float = 0.0  # further, if neighbouring elements go to different sectors


# NVIDIA A100 SXM with 40 GB.
A100 = Device(
    name="A100",
    half_flops_per_second=312e12,  # [spec] glennklockwood.com/garden/processors/A100
    single_flops_per_second=156e12,  # [spec] the same: TensorFloat-32
    vector_flops_per_second=19.5e12,  # [spec] the same: float32
    off_chip_bytes_per_second=1555e9,  # [spec] the same: HBM
    launch_seconds=2.26e-6,  # [measured] an empty kernel: Vellaisamy et al., arXiv:2504.11750, Table V
    dataflow=False,
    wave_elements=108 * 128 * 256,  # [spec] 108 multiprocessors; [assumed] each takes 128 x 256
    sector_bytes=32,  # [assumed] as on NVIDIA's other GPUs
    product_efficiency=0.8,  # [fitted]
    narrow_load_cost=0.337,  # [fitted]
    dispatch_seconds=1.27e-6,  # [fitted]
    gather_element_seconds=1.19e-11,  # [fitted]
    scatter_element_seconds=2.54e-11,  # [fitted]
    lone_scatter_element_seconds=5.19e-11,  # [fitted]
)

# SambaNova SN30. "DFModel" is the README of that research performance model.
RDU = Device(
    name="RDU",
    half_flops_per_second=614e12,  # [derived] DFModel; SambaNova says over 600 TFLOP/s in bfloat16
    single_flops_per_second=307e12,  # [assumed] half of that, as on the A100
    vector_flops_per_second=38.4e12,  # [assumed] a sixteenth of it, as on the A100
    off_chip_bytes_per_second=300e9,  # [assumed] DDR, as DFModel assumes
    launch_seconds=A100.launch_seconds,  # [assumed]
    dataflow=True,
    product_efficiency=A100.product_efficiency,  # [assumed] so that neither is flattered
    dispatch_seconds=A100.dispatch_seconds,  # [assumed]
)

DEVICES = {"a100": A100, "rdu": RDU}
