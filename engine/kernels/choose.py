"""Picks a kernel set, and says so whenever it is not the fastest kind."""

import importlib.util
import logging
from typing import Any

import torch

from common.errors import UserError
from engine.kernels import cpu
from engine.kernels.interface import Kernels
from engine.kernels.reference import TorchKernels

log = logging.getLogger(__name__)


def choose_kernels(
    name: str, device: torch.device, dtype: torch.dtype, threads: int, deterministic: bool = False
) -> Kernels[Any]:
    """The C kernels are deterministic whether asked or not."""
    tuned, obstacle = _tuned_sets(device, dtype)
    if name == "auto":
        name = tuned[-1] if tuned else "torch"
        if not tuned:
            log.warning("using plain torch kernels, which decode at under half the speed: %s", obstacle)
    if name == "torch":
        if deterministic:
            cure = obstacle or "Use --kernels auto."
            raise UserError(
                f"plain torch kernels cannot be deterministic: their sums follow the batch. {cure}"
            )
        return TorchKernels()
    if name not in tuned:
        choices = ", ".join(["auto", "torch", *tuned])
        raise UserError(f"--kernels {name} cannot run here. Choose from: {choices}. {obstacle}".strip())
    if name == "triton":
        from engine.kernels.triton.card import Card
        from engine.kernels.triton.kernel_set import TritonKernels

        return TritonKernels(deterministic, Card.of(device))
    return cpu.CpuKernels(name.removeprefix("cpu-"), dtype, threads)


def slower_set(name: str, device: torch.device, dtype: torch.dtype) -> str:
    sets = ["torch", *_tuned_sets(device, dtype)[0]]
    return sets[max(0, sets.index(name) - 1)]


def hardware_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def _tuned_sets(device: torch.device, dtype: torch.dtype) -> tuple[list[str], str]:
    """The usable sets, slowest first; or none, and why."""
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return [], "Triton is not installed. Install a CUDA build of torch, which brings it."
        return ["triton"], ""
    if dtype not in cpu.DTYPES:
        return [], "The CPU kernels have no float16. Use --dtype bfloat16 or float32."
    if usable := cpu.usable_instruction_sets():
        return [f"cpu-{name}" for name in usable], ""
    return [], "The CPU kernels were not built. Install a C compiler and Python's headers, and reinstall."
