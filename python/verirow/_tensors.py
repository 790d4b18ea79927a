"""Gives the engine the bytes of a state dict's arrays. Only an array that isn't contiguous is copied."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import RequestError

# These are a tensor's name, its type as safetensors spells it, its shape and its bytes.
Tensor = tuple[str, str, tuple[int, ...], NDArray[np.uint8]]

_NUMPY_TYPES = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_NUMPY_KINDS = {"f": "F", "i": "I", "u": "U"}
_DLPACK_KINDS = {0: "I", 1: "U", 2: "F", 4: "BF"}
_DLPACK_FLOAT8_E4M3FN = 10
# The second is host memory that CUDA has pinned.
_DLPACK_HOST_DEVICES = (1, 3)
_GATHERING_ADVICE = "gather a sharded tensor first, with `full_tensor()` or a full state dict"


class _DLTensor(ctypes.Structure):
    """DLPack's description of a tensor, with its device and its type written out as their fields."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLPackView:
    """Shows a DLPack tensor to NumPy as opaque items, since NumPy's own reader refuses bfloat16.

    We never mark the capsule as used, so it frees the tensor when the last array over this view is gone.
    """

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        if tensor.lanes != 1 or tensor.bits % 8 != 0:
            raise ValueError("its type has no whole number of bytes for each value")
        shape = tuple(tensor.shape[: tensor.ndim])
        if not tensor.data and 0 not in shape:
            raise ValueError(f"it has no data; {_GATHERING_ADVICE}")
        width = tensor.bits // 8
        self.dtype = _dlpack_type(tensor.type_code, tensor.bits)
        self.__array_interface__ = {
            "version": 3,
            "data": ((tensor.data or 0) + tensor.byte_offset, True),
            "typestr": f"|V{width}",
            "shape": shape,
            "strides": tuple(width * stride for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None,
        }


def tensors_of(weights: Mapping[str, Any]) -> list[Tensor]:
    tensors = []
    for name, value in weights.items():
        try:
            dtype, array = _view(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise RequestError(f"state_dict: {name}: {error}", param="weights") from error
        tensors.append((name, dtype, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
    return tensors


def _view(value: Any) -> tuple[str, NDArray[Any]]:
    if isinstance(value, np.ndarray):
        return _numpy_type(value.dtype), value
    if hasattr(value, "__dlpack__"):
        return _dlpack_view(value)
    try:
        buffer = memoryview(value)
    except TypeError:
        raise TypeError(f"a {type(value).__name__} has neither DLPack nor the buffer protocol") from None
    array = np.asarray(buffer)
    return _numpy_type(array.dtype), array


def _dlpack_view(value: Any) -> tuple[str, NDArray[Any]]:
    if value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        raise ValueError(f"it is on the device {getattr(value, 'device', 'of an accelerator')}; move it to the CPU")
    # PyTorch doesn't export a tensor that needs gradients. A detached one shares its memory.
    exported = value.detach() if getattr(value, "requires_grad", False) else value
    if hasattr(exported, "untyped_storage"):
        _check_storage(exported)
        # PyTorch may keep a negation as a flag beside the values, and DLPack drops that flag.
        exported = exported.resolve_neg()
    view = _DLPackView(exported.__dlpack__())
    return view.dtype, np.asarray(view)


def _check_storage(tensor: Any) -> None:
    """FSDP frees a storage while its views keep their shapes. Reading such a view would crash the process."""
    if tensor.numel() == 0:
        return
    storage = tensor.untyped_storage()
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + span + 1) * tensor.element_size()
    try:
        has_data = storage.data_ptr() != 0
    except RuntimeError:
        # A wrapper such as DTensor has a storage of the right size, which refuses to give an address.
        has_data = False
    if not has_data:
        raise ValueError(f"it has no data; {_GATHERING_ADVICE}")
    if storage.nbytes() < needed:
        raise ValueError(f"its storage has {storage.nbytes()} of the {needed} bytes that it needs; {_GATHERING_ADVICE}")


def _numpy_type(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject or not dtype.isnative:
        raise ValueError(f"its type is {dtype.str}, which isn't a number in this machine's byte order")
    if dtype.name in _NUMPY_TYPES:
        return _NUMPY_TYPES[dtype.name]
    return f"{_NUMPY_KINDS[dtype.kind]}{8 * dtype.itemsize}" if dtype.kind in _NUMPY_KINDS else dtype.name


def _dlpack_type(code: int, bits: int) -> str:
    if code == _DLPACK_FLOAT8_E4M3FN:
        return "F8_E4M3"
    return f"{_DLPACK_KINDS[code]}{bits}" if code in _DLPACK_KINDS else f"DLPack's type {code}"
