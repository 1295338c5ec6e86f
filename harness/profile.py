"""Where a step's time goes, from the spans that the trainer and the router mark."""

from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import profile

STEP = "step"
PHASES = ("data", "forward", "backward", "optimizer ", "communication")
PRODUCTS = (
    "aten::mm",
    "aten::bmm",
    "aten::addmm",
    "aten::baddbmm",
    "aten::_scaled_mm",
    "mkldnn::_linear",
    "aten::mkldnn",
)


def phase_table(trace: profile, steps: int, on_gpu: bool) -> str:
    """Milliseconds a step in each phase. On a GPU these are its kernels' times, which may overlap."""
    spent: Counter[str] = Counter()
    for event in trace.events() or []:
        if event.device_type != DeviceType.CPU:
            continue
        microseconds = event.device_time_total if on_gpu else event.cpu_time_total
        if event.name == STEP:
            spent[STEP] += event.cpu_time_total
        elif event.name.startswith(PHASES):
            spent[event.name] += microseconds
        elif on_gpu and event.name.startswith("autograd::engine::evaluate_function"):
            spent["backward"] += microseconds  # a GPU's backward pass runs on another thread, outside its span
        elif event.name.startswith(PRODUCTS):
            spent["products"] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    whole, products = spent.pop(STEP), spent.pop("products", 0)
    rows = {**spent, "other": max(0, whole - spent.total()), "whole step": whole, "matrix products in it": products}
    lines = [f"{name:<34}{time / steps / 1000:>9.2f}{time / whole:>8.0%}" for name, time in rows.items()]
    return "\n".join([f"{'phase':<34}{'ms a step':>9}{'share':>8}", *lines])
