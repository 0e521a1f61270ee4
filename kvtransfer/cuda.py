"""The few calls of CUDA's driver API that are needed. torch's own IPC leaves files in /dev/shm."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from kvtransfer.backend import Piece, TransferError

LAZY_ENABLE_PEER_ACCESS = 1
STREAM_NON_BLOCKING = 1
STREAM_LEGACY = 1
P2P_NATIVE_ATOMICS = 3


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise TransferError(f"{name}: {(text.value or b'unknown error').decode()}")


@functools.cache
def _device_and_context(gpu: int) -> tuple[c_int, c_void_p]:
    device, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)  # the one that torch uses
    return device, context


def use(gpu: int) -> None:
    """Makes it this thread's current device, for torch and every other library too."""
    _call("cuCtxSetCurrent", _device_and_context(gpu)[1])


def bus_id(gpu: int) -> str:
    """As /sys/bus/pci/devices spells it."""
    text = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", text, len(text), _device_and_context(gpu)[0])
    return text.value.decode().lower()[-12:]


def shares_atomics(gpu: int, other: int) -> bool:
    """Whether one can do atomic operations on the other's memory. NVLink can, and PCIe mostly cannot."""
    answer, devices = c_int(), (c_int(), c_int())
    for device, number in zip(devices, (gpu, other), strict=True):
        _call("cuDeviceGet", byref(device), number)  # which opens no context there
    _call("cuDeviceGetP2PAttribute", byref(answer), P2P_NATIVE_ATOMICS, *devices)
    return bool(answer.value)


def export(address: int) -> tuple[bytes, int]:
    """A handle to the allocation around `address`, and how far into it that lies."""
    base, size, handle = c_uint64(), c_size_t(), _IpcHandle()
    _call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(address))
    _call("cuIpcGetMemHandle", byref(handle), base)
    return bytes(handle), address - base.value


def attach(handle: bytes) -> int:
    base = c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(base), _IpcHandle.from_buffer_copy(handle), LAZY_ENABLE_PEER_ACCESS)
    return base.value


def detach(base: int) -> None:
    _call("cuIpcCloseMemHandle", c_uint64(base))


def wait_for_default_stream() -> None:
    """torch's other streams never wait for it, nor it for them."""
    _call("cuStreamSynchronize", c_void_p(STREAM_LEGACY))


def copy(local: int, remote: int, pieces: list[Piece]) -> None:
    """Copies on a stream apart from compute, and waits for it."""
    stream = c_void_p()
    _call("cuStreamCreate", byref(stream), STREAM_NON_BLOCKING)
    try:
        for piece in pieces:
            target, source = c_uint64(local + piece.local), c_uint64(remote + piece.remote)
            _call("cuMemcpyDtoDAsync_v2", target, source, c_size_t(piece.size), stream)
    finally:
        _call("cuStreamSynchronize", stream)
        _call("cuStreamDestroy_v2", stream)
