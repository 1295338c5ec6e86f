"""What each GPU can multiply at best, and the share of that which a run used."""

from collections.abc import Mapping
from typing import Any

# The maker's figure for dense bf16 products with fp32 sums, by the driver's exact name: one chip is sold at several
# speeds, and a slice or a laptop part must not be taken for the whole card.
# They agree with torchtitan/tools/utils.py and, for the RTX 4090 and the H200 NVL, nanochat/common.py.
PEAK_TERAFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA GeForce RTX 4090": 165,
    "NVIDIA L40S": 362,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 836,
    "NVIDIA B200": 2250,
}


def mfu(summary: Mapping[str, Any]) -> float | None:
    """A run's model FLOPs as a share of its cards' peak. None for an unknown card, fp32, or a run with no step yet."""
    peak = PEAK_TERAFLOPS.get(summary["hardware"]["device"])
    if not peak or summary["precision"] != "bfloat16" or not summary["tokens_per_second"]:
        return None
    return summary["tokens_per_second"] * summary["flops_per_token"] / (summary["world_size"] * peak * 1e12)
