"""Other accelerators, as the few figures that a roofline model needs. Nothing here is calibrated.

Marks are those of presets.yaml. Every figure is second-hand, and the RDU's are mostly unpublished.
"""

from typing import NamedTuple


class Device(NamedTuple):
    name: str
    half_flops_per_second: float  # products of 16-bit and narrower numbers
    single_flops_per_second: float  # products of wider ones
    vector_flops_per_second: float  # all other arithmetic
    off_chip_bytes_per_second: float
    launch_seconds: float
    dataflow: bool  # whether a whole graph can run as one pipeline, with its intermediates on the chip


# NVIDIA A100 SXM with 40 GB.
A100 = Device(
    name="A100",
    half_flops_per_second=312e12,  # [spec] glennklockwood.com/garden/processors/A100
    single_flops_per_second=156e12,  # [spec] the same: TensorFloat-32
    vector_flops_per_second=19.5e12,  # [spec] the same: float32
    off_chip_bytes_per_second=1555e9,  # [spec] the same: HBM
    launch_seconds=2.26e-6,  # [measured] an empty kernel: Vellaisamy et al., arXiv:2504.11750, Table V
    dataflow=False,
)

# SambaNova SN30. "DFModel" is the README of that research performance model.
RDU = Device(
    name="RDU",
    half_flops_per_second=614e12,  # [derived] DFModel; SambaNova says over 600 TFLOP/s in bfloat16
    single_flops_per_second=307e12,  # [assumed] half of that, as on the A100
    vector_flops_per_second=38.4e12,  # [assumed] a sixteenth of it, as on the A100
    off_chip_bytes_per_second=300e9,  # [assumed] DDR, as DFModel assumes
    launch_seconds=2.26e-6,  # [assumed] the A100's
    dataflow=True,
)
