"""`P2PBuffer`: an array on a device."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import extents
from peerlane._arrays import dtypes, exports, handles, imports, tensors, views
from peerlane._arrays.foreign import fences_for
from peerlane._arrays.handles import BufferHandle
from peerlane._arrays.hazards import until_unclaimed
from peerlane._devices import pinning, streams
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.cuda import frameworks
from peerlane._devices.device import Device
from peerlane._errors import ClosedError, PeerlaneError
from peerlane._native import BufferExporter, View
from peerlane._runtime import interrupts
from peerlane._runtime.component import Closing, in_thread
from peerlane._runtime.waiting import block, suspend

if TYPE_CHECKING:
    from peerlane._transfer.transfer import Transfer


class SharedState:
    """What a buffer and all of its views have in common. It keeps no memory alive."""

    transfer: Transfer | None = None
    chunk_size = 0  # not streaming
    exports = 0
    still_there: Callable[[], bool] | None = None  # for a wrapped array that can move its memory
    version_counter: Any = None  # for a wrapped tensor
    on_close: Callable[[P2PBuffer], None] | None = None  # for a tracked or an opened one


_DLPACK_HOST = 1, 0


class P2PBuffer(BufferExporter, Closing):
    """A buffer is an array on a device, which other libraries can use without a copy.

    Get one from `fabric.buffers`, from a pool or from `peerlane.wrap`, and not from this
    constructor. Export it with `numpy`, `torch.from_dlpack`, `memoryview` or
    `__cuda_array_interface__`. Avoid `torch.asarray` and `torch.frombuffer`, which ignore a host
    buffer's dtype and shape.

    An export first waits for the transfers scheduled so far that read or write those bytes. A later
    transfer does not know of an earlier export, so leave the exported array alone until that
    transfer is done.

    Indexing the first axis, `view` and `reshape` give views, and neither copy nor wait. Pickling
    shares the memory, as `Fabric.share` does. The memory goes back to its pool when the buffer, its
    views, its exports and its transfers have all gone.

    Example:
        ```python
        buffer = fabric.buffers.create(np.arange(12), "cpu:1")
        row = buffer.reshape(3, 4)[1]
        assert row.numpy().tolist() == [4, 5, 6, 7]
        ```
    """

    __slots__ = ("__weakref__", "_closed", "_interface_export", "_shared_state", "_view")

    def __init__(self, view: View, family: SharedState | None = None) -> None:
        self._view = view
        self._closed = False
        self._shared_state = family  # made on first need, which keeps allocation cheap
        if view.device.kind == "cuda" and frameworks.has_cuda_build_of_pytorch():
            self.__class__ = _GpuBuffer

    @property
    def device(self) -> Device:
        """The buffer's memory is on this device."""
        return self._view.device

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape has the length of each axis."""
        return self._view.shape

    @property
    def ndim(self) -> int:
        """This is the number of axes."""
        return len(self._view.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """This is the NumPy dtype of the elements, also for a buffer made from a tensor."""
        return self._view.dtype

    @property
    def size(self) -> int:
        """This is the number of elements."""
        return self._view.size

    @property
    def nbytes(self) -> int:
        """This is the total size of the elements, in bytes."""
        return self._view.nbytes

    @property
    def closed(self) -> bool:
        """This is true once `close` has been called."""
        return self._closed

    @property
    def transfer(self) -> Transfer | None:
        """This is the latest transfer into the buffer or into one of its views, if any."""
        return shared_state_of(self).transfer

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d buffer has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<P2PBuffer {self.dtype} {self.shape} on {self.device}{state}>"

    def __reduce__(self) -> tuple[object, tuple[BufferHandle]]:
        """Shares the memory."""
        return open_shared, (share(self),)

    def __copy__(self) -> P2PBuffer:
        return P2PBuffer(view_of(self), shared_state_of(self))

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError("a P2PBuffer does not copy itself; use create()")

    # Views

    def __getitem__(self, key: slice | int) -> P2PBuffer:
        """Returns a view of one index, or of a slice, of the first axis."""
        return P2PBuffer(views.indexed(view_of(self), key), shared_state_of(self))

    def __iter__(self) -> Iterator[P2PBuffer]:
        return map(self.__getitem__, range(len(self)))

    def view(self, dtype: Any) -> P2PBuffer:
        """Returns a view of the same bytes with another dtype.

        As in NumPy, the last axis grows or shrinks if the size of an element changes.

        Args:
            dtype: A NumPy dtype, a PyTorch dtype or the name of one.

        Raises:
            ValueError: The size changes, and the last axis is not contiguous or does not divide
                into elements of the new size.
        """
        return P2PBuffer(views.retyped(view_of(self), dtypes.resolve(dtype)), shared_state_of(self))

    def reshape(self, shape: Any, *more: int) -> P2PBuffer:
        """Returns a view of the same elements in another shape.

        Pass the shape as a tuple or as separate integers. One length may be -1, and is then
        inferred.

        Raises:
            ValueError: The number of elements differs, or the buffer is not contiguous.
        """
        wanted = extents((shape, *more) if more else shape)
        return P2PBuffer(views.reshaped(view_of(self), wanted), shared_state_of(self))

    # Waiting

    def wait(self, timeout: float | None = None) -> Self:
        """Waits for the transfers that read or write the buffer, and returns the buffer.

        `await buffer` is the async version. Cancelling that ends only the wait.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: A transfer has not ended in time. It carries on.
            TransferError: A transfer that failed or was cancelled has left the contents incomplete.
        """
        block(until_unclaimed(view_of(self)), timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        yield from suspend(until_unclaimed(view_of(self))).__await__()
        return self

    def chunks(self, timeout: float | None = None) -> Chunks:
        """Returns an iterator that yields each chunk of a streaming buffer as soon as it arrives.

        Schedule the transfer into the buffer first. The chunks are flat views, which you can use or
        send on while the rest is still being copied.

        Args:
            timeout: The most seconds to wait for each chunk, or None for no limit.

        Raises:
            ValueError: The buffer was made neither by `allocate_streaming` nor with a `chunk_size`.

        Example:
            ```python
            buffer = fabric.pool("cpu:1").allocate_streaming(4 << 20, chunk_size=1 << 20)
            fabric.scheduler.schedule(np.ones(4 << 20, np.uint8), buffer)
            assert sum(int(chunk.numpy().sum()) for chunk in buffer.chunks()) == 4 << 20
            ```
        """
        chunk_size = shared_state_of(self).chunk_size
        if not chunk_size:
            raise ValueError(
                "only a streaming buffer has chunks; "
                "use allocate_streaming(), or create() with a chunk_size"
            )
        return Chunks(self.reshape(-1), max(1, chunk_size // self.dtype.itemsize), timeout)

    def flush(self) -> None:
        """Waits for the buffer's transfers as `wait` does, and then syncs a mapped file to disk."""
        view = view_of(self.wait())
        if view.fd >= 0:
            os.fsync(view.fd)

    async def aflush(self) -> None:
        """This is the async version of `flush`. Cancelling ends only the wait."""
        await self
        await in_thread(self.flush)

    # Exports

    def numpy(self) -> NDArray[Any]:
        """Waits for the buffer's transfers, and returns the contents as a NumPy array.

        Returns:
            A view of the same memory for a buffer in this host's memory. For a buffer on a GPU or
                on another host, a read-only copy.

        Raises:
            TransferError: A transfer that failed or was cancelled has left the contents incomplete.
        """
        return exports.to_numpy(view_of(self.wait()), _Export(self))

    @on_callers_streams
    async def anumpy(self) -> NDArray[Any]:
        """This is the async version of `numpy`. Cancelling ends only the wait."""
        view = view_of(await self)
        if self.device.capabilities.host_accessible:
            return exports.to_numpy(view, _Export(self))
        await in_thread(streams.wait, fences_for(view))
        return await in_thread(exports.to_numpy, view, None)

    def __bytes__(self) -> bytes:
        return self.view(f"V{self.dtype.itemsize}").numpy().tobytes()  # with any padding

    def _buffer_exporter(self, with_format: bool) -> NDArray[Any]:
        interrupts.keep_swallowed(None)
        if not self.device.capabilities.host_accessible:
            raise BufferError(f"the host cannot address {self.device}; .numpy() makes a copy")
        if with_format and not dtypes.has_buffer_format(self.dtype):
            raise BufferError(
                f"the buffer protocol cannot express {self.dtype}; use .numpy() or .view('uint8')"
            )
        try:
            return self.numpy()
        except PeerlaneError:  # it will come again
            raise
        except BaseException as error:
            interrupts.keep_swallowed(error)  # by NumPy, which calls `__array__` next
            raise

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        interrupts.raise_swallowed()
        if copy is False and not self.device.capabilities.host_accessible:
            raise ValueError(f"NumPy can have a buffer on {self.device} only as a copy")
        if copy is None:  # which NumPy 1 does not take
            return np.asarray(self.numpy(), dtype)
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        on_host = self.device.capabilities.host_accessible
        wanted = dl_device or self.__dlpack_device__()
        if wanted == self.__dlpack_device__() and not copy:
            exported = self.wait()
        elif wanted == _DLPACK_HOST and copy is not False:
            exported = wrap(
                self.numpy().copy() if on_host else exports.download(view_of(self.wait()))
            )
        else:
            raise BufferError(
                f"a buffer on {self.device} cannot be exported with dl_device={dl_device} and "
                f"copy={copy}; make the copy with create()"
            )
        return exports.to_dlpack(
            view_of(exported), _Export(exported), stream, max_version, copied=exported is not self
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.backend.dlpack_device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        offers = self.device.capabilities
        if offers.host_accessible or offers.remote or not dtypes.has_typestr(self.dtype):
            raise AttributeError(
                f"__cuda_array_interface__ cannot describe {self.dtype} on {self.device}; "
                "use DLPack"
            )
        view = view_of(self.wait())
        # A consumer just holds this object, so the memory has to outlast `close`.
        self._interface_export = view, _Export(self)
        return exports.cuda_array_interface(view)

    @property
    def __jax_array__(self) -> Callable[[], Any]:
        """JAX would otherwise use `__cuda_array_interface__`, and keep no reference to this."""
        if self.device.kind != "cuda":
            raise AttributeError(f"JAX takes a buffer on {self.device} as it takes a NumPy array")
        return lambda: importlib.import_module("jax.dlpack").from_dlpack(self)

    # Closing

    def close(self) -> None:
        """Releases this buffer's hold on its memory. Its views, exports and transfers stay valid.

        Using the buffer afterwards raises `ClosedError`. The call does not wait, unless the buffer
        is a tracked replica whose bytes an exported replica still has to get.
        """
        self._closed = True
        self._view = self._view.owned_by(None)
        if self._shared_state is not None and self._shared_state.on_close is not None:
            self._shared_state.on_close(self)

    async def aclose(self) -> None:
        """This is the async version of `close`."""
        if self._shared_state is not None and self._shared_state.on_close is not None:
            await in_thread(self.close)
        else:
            self.close()

    def _check_open(self) -> None:
        view_of(self)


class _WithoutBufferProtocol(type):
    def mro(cls) -> list[type]:
        return [base for base in super().mro() if base is not BufferExporter]


class _GpuBuffer(P2PBuffer, metaclass=_WithoutBufferProtocol):
    """The type of a `P2PBuffer` on a GPU, in a program that has loaded PyTorch's CUDA build.

    `torch.asarray` looks no further if an object's type has the buffer protocol, even one that
    always refuses. Other programs keep the `BufferError` of that refusal.
    """

    __slots__ = ()


class Chunks:
    """This iterator yields the chunks of a streaming buffer, in `for` or `async for`.

    It comes from `P2PBuffer.chunks`.

    Raises:
        TimeoutError: A chunk has not arrived in time. You can ask for it again.
        TransferError: The transfer failed before it had filled the chunk.
        ValueError: No transfer into the buffer has been scheduled.
    """

    def __init__(self, flat: P2PBuffer, count: int, timeout: float | None) -> None:
        self._flat, self._count, self._timeout = flat, count, timeout
        self._start = 0

    def __repr__(self) -> str:
        return f"<Chunks of {self._count} elements of {self._flat!r}>"

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> P2PBuffer:
        chunk = self._upcoming(StopIteration)
        block(until_unclaimed(view_of(chunk), readers=False), self._timeout)
        self._start += self._count
        return chunk

    async def __anext__(self) -> P2PBuffer:
        chunk = self._upcoming(StopAsyncIteration)
        await suspend(until_unclaimed(view_of(chunk), readers=False), self._timeout)
        self._start += self._count
        return chunk

    def _upcoming(self, end: type[Exception]) -> P2PBuffer:
        if self._flat.closed or self._start >= self._flat.size:
            self._flat.close()
            raise end
        if self._flat.transfer is None:
            raise ValueError(
                "no transfer fills this buffer; schedule one before reading its chunks "
                "(with after=, if the data is not ready)"
            )
        return self._flat[self._start : self._start + self._count]


class _Export:
    """Counts, for as long as it lives, as foreign code that can change a buffer's memory."""

    _shared_state: SharedState | None = None  # if Ctrl-C has cut `__init__` short

    def __init__(self, buffer: P2PBuffer) -> None:
        self._shared_state = shared_state_of(buffer)
        self._shared_state.exports += 1

    def __del__(self) -> None:
        if self._shared_state is not None:
            self._shared_state.exports -= 1


def wrap(array: Any, *, pin: bool = False) -> P2PBuffer:
    """Returns a `P2PBuffer` over the memory of another library's array, without a copy.

    The buffer keeps the array alive. Writing into a wrapped tensor bypasses autograd, as writing
    through `.data` does. If you resize the tensor, wrap it again.

    Args:
        array: Any array with DLPack, the buffer protocol or `__cuda_array_interface__`.
        pin: Whether to pin a host array, so that GPUs copy to and from this buffer without staging.

    Raises:
        TypeError: The array is not plain memory. Examples are masked arrays, `DTensor`s and sparse
            or quantized tensors.

    Example:
        ```python
        array = np.zeros(4, np.float32)
        assert pl.wrap(array).view("uint8").shape == (16,)
        ```
    """
    view = view_of(array)
    if isinstance(array, P2PBuffer):
        shared_state = shared_state_of(array)
    else:
        shared_state = SharedState()
        shared_state.exports = 1  # the array itself
        shared_state.version_counter = tensors.version_counter(array)
        shared_state.still_there = tensors.watch_storage(view)
    pins = pin and view.device.capabilities.host_accessible
    return P2PBuffer(pinning.pin(view) if pins else view, shared_state)


def share(buffer: P2PBuffer) -> BufferHandle:
    """Waits for the buffer's transfers, as every export does."""
    if not isinstance(buffer, P2PBuffer):
        raise TypeError(
            f"only a P2PBuffer can be shared, not a {type(buffer).__name__}; use create()"
        )
    handle = handles.handle_of(view_of(buffer.wait()))
    shared_state_of(buffer).exports += 1  # for good
    return handle


def open_shared(handle: BufferHandle) -> P2PBuffer:
    shared_state = SharedState()
    shared_state.exports = 1  # its owner
    view = handles.open_view(handle)
    if view.device.kind == "cuda":
        shared_state.on_close = lambda closed: handles.give_back(closed.device)
    return P2PBuffer(view, shared_state)


# What the layers above need of a buffer, and users do not.


def view_of(buffer: Any) -> View:
    """The memory of any buffer argument."""
    if not isinstance(buffer, P2PBuffer):
        return imports.import_array(buffer)
    view = buffer._view  # before the check, since another thread may be closing it
    if buffer._closed:
        raise ClosedError("the P2PBuffer is closed")
    shared_state = buffer._shared_state
    if (
        shared_state is not None
        and shared_state.still_there is not None
        and not shared_state.still_there()
    ):
        raise ValueError("the wrapped tensor has been resized or moved since; wrap it again")
    return view


def last_view_of(buffer: P2PBuffer) -> View:
    """Returns its view, unchecked. That of a closed buffer has no owner."""
    return buffer._view


def leave_shared_state(buffer: P2PBuffer) -> None:
    """Parts a closed buffer from the state that it shared with its views."""
    latest, buffer._shared_state = buffer.transfer, None
    shared_state_of(buffer).transfer = latest


def shared_state_of(buffer: P2PBuffer) -> SharedState:
    if buffer._shared_state is None:
        shared_state = SharedState()
        buffer._shared_state = (
            buffer._shared_state or shared_state
        )  # in one step, as another thread may do the same
    return buffer._shared_state


def streaming(view: View, chunk_size: int) -> P2PBuffer:
    shared_state = SharedState()
    shared_state.chunk_size = chunk_size
    return P2PBuffer(view, shared_state)


def is_streaming(buffer: Any) -> bool:
    return isinstance(buffer, P2PBuffer) and shared_state_of(buffer).chunk_size > 0


def is_exposed(buffer: Any) -> bool:
    """Whether foreign code can change this memory without asking Peerlane first."""
    return (
        not isinstance(buffer, P2PBuffer)
        or shared_state_of(buffer).exports > 0
        or buffer._view.fd >= 0
    )


def note_transfer(targets: Iterable[Any], transfer: Transfer) -> None:
    """Tells buffers of the transfer that writes them, and PyTorch of the write to its tensors."""
    counters = []
    for target in targets:
        if isinstance(target, P2PBuffer):
            shared_state = shared_state_of(target)
            shared_state.transfer = transfer
            if shared_state.version_counter is not None:
                counters.append(shared_state.version_counter)
        elif tensors.is_tensor(target):
            counters.append(target)
    tensors.count_writes(counters)
