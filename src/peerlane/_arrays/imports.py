"""Views of other libraries' arrays, without a copy."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from peerlane import _native
from peerlane._arguments import extents
from peerlane._arrays import dtypes, tensors, views
from peerlane._arrays.foreign import Foreign, Users
from peerlane._devices import registry, streams
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._native import Fence, View


def import_array(array: Any) -> View:
    """A view that keeps `array`'s memory alive."""
    if isinstance(array, np.ndarray):
        # `np.ma` would import it, and a child that was forked meanwhile would hang on that.
        masked = type(array) is not np.ndarray and sys.modules.get("numpy.ma.core")
        if masked and isinstance(array, getattr(masked, "MaskedArray", ())):
            raise TypeError("a masked array would lose its mask; pass its .data, or .filled()")
        dtype = array.dtype
        dtypes.check_plain(dtype)
        return _native.from_numpy(array, host_device(0), dtype)
    torch = tensors.pytorch()
    if torch is not None and isinstance(array, torch.Tensor):
        return tensors.import_tensor(array, torch)
    if isinstance(array, np.generic):
        return import_array(np.broadcast_to(array, ()))
    interface = getattr(array, "__cuda_array_interface__", None)
    has_dlpack = hasattr(array, "__dlpack__")
    # Only the interface names the producer's stream, and only DLPack knows the newer types.
    if interface and (not has_dlpack or ("stream" in interface and _is_numpy_type(interface))):
        return _import_cuda_interface(array, interface)
    # The buffer protocol comes before DLPack, whose old form cannot say that an array is read-only.
    try:
        if not interface:
            return import_array(np.asarray(memoryview(array)))
    except (TypeError, ValueError, BufferError) as error:
        refusal = str(error)
    if has_dlpack:
        is_jax = type(array).__module__.startswith("jax")  # immutable, whatever its capsule says
        return _import_dlpack(array, read_only=is_jax or bool(interface and interface["data"][1]))
    raise TypeError(
        f"cannot use a {type(array).__name__} as a buffer ({refusal}); pass a P2PBuffer, "
        "or an array with DLPack, the buffer protocol or __cuda_array_interface__"
    )


def _import_dlpack(array: Any, *, read_only: bool) -> View:
    place = registry.from_dlpack(*array.__dlpack_device__())
    capsule, _ = _request_capsule(array, place)
    owner, code, address, shape, strides, writable = _native.unpack_dlpack(capsule)
    if not place.capabilities.host_accessible:
        owner = Foreign(owner, lambda: Users(unnamed=[lambda: _request_capsule(array, place)[1]]))
    dtype = dtypes.from_dlpack(code)
    strides = [stride * dtype.itemsize for stride in strides]
    writable = writable and not read_only
    return _native.make_view(owner, place, dtype, address, shape, strides, writable, -1)


def _request_capsule(array: Any, place: Device) -> tuple[object, list[Fence]]:
    """Returns the capsule, and fences behind the work for which its producer makes us wait."""
    gpu = place.backend.open()
    ours = [gpu.new_stream()] if gpu else []
    request = functools.partial(array.__dlpack__, **({"stream": ours[0].handle} if ours else {}))
    try:
        capsule = request(max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = request()
    return capsule, streams.mark(ours)


def _is_numpy_type(interface: dict[str, Any]) -> bool:
    typestr = interface["typestr"]
    return len(interface.get("descr") or ()) > 1 or (typestr[1] != "V" and typestr[1:] != "f1")


def _import_cuda_interface(array: Any, interface: dict[str, Any]) -> View:
    try:
        (address, read_only), shape = interface["data"], extents(interface["shape"])
        fields = interface.get("descr") or [("", "")]
        dtype = descr_to_dtype(fields) if fields[0][0] or fields[1:] else interface["typestr"]
        dtype = dtypes.resolve(dtype)
        strides = interface.get("strides") or views.dense_strides(shape, dtype.itemsize)
    except (KeyError, ValueError) as error:
        raise TypeError(
            f"the {type(array).__name__} has a malformed __cuda_array_interface__ ({error!r})"
        ) from None
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; pass its data alone")
    if min(shape, default=0) < 0 or not (address or 0 in shape):
        raise ValueError(f"no array has shape {shape} at address {address}")
    place = registry.holding(address)
    owner = Foreign(array, functools.partial(_interface_stream, array, place))
    return _native.make_view(owner, place, dtype, address, shape, strides, not read_only, -1)


def _interface_stream(array: Any, gpu: Device) -> Users:
    """Read for each transfer, since CuPy names the stream that is current."""
    stream = array.__cuda_array_interface__.get("stream", streams.LEGACY_STREAM)
    return Users([] if stream is None else streams.resolve(stream, [gpu]))
