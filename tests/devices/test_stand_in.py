"""The stand-in driver catches the mistakes that it is there to catch."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
import stand_in

pytest.importorskip("cuda.bindings")

# `cu.MemAlloc(1)` gives what cuMemAlloc makes and insists on success; `code.MemAlloc(1)` gives the
# result code instead.
HELPERS = """
import ctypes, mmap, os, signal, socket, threading
from cuda.bindings import driver
import stand_in

MIB = 1 << 20
FD = driver.CUmemAllocationHandleType(1)

class Calls:
    def __init__(self, unpack):
        self.unpack = unpack
    def __getattr__(self, name):
        return lambda *arguments: self.unpack(*getattr(driver, "cu" + name)(*arguments))

def checked(result, value=None, *rest):
    assert result == 0, result
    return (value, *rest) if rest else value

cu, code = Calls(checked), Calls(lambda result, *values: int(result))

def struct(kind, **fields):
    made = getattr(driver, kind)()
    for name, value in fields.items():
        setattr(made, name, value)
    return made

def address(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))

def filled(value, size=64):
    memory = int(cu.MemAlloc(size))
    cu.MemsetD8(memory, value, size)
    cu.CtxSynchronize()
    return memory

def read(memory, size=64):
    result = bytearray(size)
    cu.MemcpyDtoH(result, memory, size)
    return bytes(result)

def location(device):
    return struct("CUmemLocation", type=driver.CUmemLocationType(1), id=device)

def properties(device, **fields):
    pinned = driver.CUmemAllocationType(1)
    return struct("CUmemAllocationProp", type=pinned, location=location(device), **fields)

def shareable(device, size=2 * MIB):
    return cu.MemCreate(size, properties(device, requestedHandleTypes=FD), 0)

def view(handle, size=2 * MIB):
    cu.MemMap(begin := int(cu.MemAddressReserve(size, 0, 0, 0)), size, 0, handle, 0)
    return begin

def mapped(device, pieces=1):
    begin = int(cu.MemAddressReserve(pieces * 2 * MIB, 0, 0, 0))
    for piece in range(pieces):
        handle = cu.MemCreate(2 * MIB, properties(device), 0)
        cu.MemMap(begin + piece * 2 * MIB, 2 * MIB, 0, handle, 0)
        cu.MemRelease(handle)
    return begin

def grant(begin, device, pieces=1):
    access = struct("CUmemAccessDesc", location=location(device), flags=driver.CUmemAccess_flags(3))
    return code.MemSetAccess(begin, pieces * 2 * MIB, [access], 1)

def batch(copies, stream, order=1):
    targets, sources = ([driver.CUdeviceptr(copy[end]) for copy in copies] for end in (0, 1))
    attributes = struct("CUmemcpyAttributes", srcAccessOrder=driver.CUmemcpySrcAccessOrder(order))
    sizes = [copy[2] for copy in copies]
    return code.MemcpyBatchAsync(targets, sources, sizes, len(copies), [attributes], [0], 1, stream)

def pitched(target, source, **fields):
    unified = driver.CUmemorytype(4)
    ends = dict(dstDevice=target, srcDevice=source, dstMemoryType=unified, srcMemoryType=unified)
    return code.Memcpy3DAsync(struct("CUDA_MEMCPY3D", **ends, **{"Depth": 1} | fields), stream)

def inside(context, action):
    cu.CtxPushCurrent(context)
    result = action()
    cu.CtxPopCurrent()
    return result

def in_child(action):
    if (child := os.fork()) == 0:
        ctypes.CDLL(None).exit(action())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""

TWO_GPUS = """
cu.Init(0)
first, second = cu.DevicePrimaryCtxRetain(0), cu.DevicePrimaryCtxRetain(1)
cu.CtxPushCurrent(first)
stream, event = cu.StreamCreate(1), cu.EventCreate(0)
a, b, far = filled(1), filled(2), inside(second, lambda: filled(3))
pinned = int(cu.MemHostAlloc(64, 0))
pages = mmap.mmap(-1, 8192)
page = address(pages)
"""


def launch(program, *options, setup=TWO_GPUS, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STAND_IN_", "CUDA_"))}
    source = HELPERS + setup + textwrap.dedent(program)
    return subprocess.run(
        [stand_in.RUN, *options, sys.executable, "-Wignore", "-c", source],
        env=inherited | {"PYTHONPATH": str(stand_in.RUN.parents[1])} | settings,
        capture_output=True,
        text=True,
        timeout=90,
    )


def output(program, *options, **keywords):
    ended = launch(program, *options, **keywords)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.strip()


@pytest.mark.parametrize(
    ("ignored", "outcomes"),
    [("", "[9]"), ("cuStreamWaitEvent", "[1, 9]"), ("cuEventRecord", "[1, 9]")],
)
def test_a_missing_wait_gives_wrong_bytes(ignored, outcomes):
    program = """
        other, seen = cu.StreamCreate(1), set()
        for _ in range(200):
            cu.MemsetD8(a, 1, 64)
            cu.CtxSynchronize()
            stand_in.pause()
            cu.MemsetD8Async(a, 9, 64, stream)
            cu.EventRecord(event, stream)
            cu.StreamWaitEvent(other, event, 0)
            cu.MemcpyAsync(b, a, 64, other)
            stand_in.resume()
            cu.CtxSynchronize()
            seen.update(read(b))
        print(sorted(seen))
    """
    assert output(program, STAND_IN_IGNORE=ignored) == outcomes


def test_a_held_stream_holds_back_only_what_is_ordered_after_it():
    output("""
        blocking = cu.StreamCreate(0)
        cu.StreamWaitValue32(blocking, pinned, 1, 0)
        cu.MemcpyAsync(b, a, 64, 0)
        cu.CtxRecordEvent(first, event)
        cu.MemsetD8Async(far, 0, 64, stream)
        cu.StreamSynchronize(stream)
        assert (code.StreamQuery(1), code.EventQuery(event)) == (600, 600)
        assert stand_in.queued_bytes() == 64
        ctypes.c_uint32.from_address(pinned).value = 1
        cu.EventSynchronize(event)
        assert stand_in.queued_bytes() == 0 and read(b) == bytes([1] * 64)
    """)


GLOBAL, THREAD_LOCAL, RELAXED = range(3)
DURING_A_CAPTURE = {
    # The call, the capture's mode, and the calling thread's: what the call and the capture end in.
    ("code.MemcpyAsync(b, a, 1, stream)", GLOBAL, GLOBAL): (0, 0),
    ("code.StreamQuery(stream)", RELAXED, RELAXED): (900, 901),
    ("code.StreamWaitEvent(stream, event, 0)", RELAXED, RELAXED): (905, 901),
    ("code.EventRecord(event, stream) or code.EventQuery(event)", RELAXED, RELAXED): (907, 901),
    ("code.CtxRecordEvent(first, event)", RELAXED, RELAXED): (900, 901),
    ("code.CtxSynchronize()", RELAXED, RELAXED): (900, 901),
    ("inside(second, code.CtxSynchronize)", RELAXED, RELAXED): (0, 0),
    ("code.EventQuery(event)", GLOBAL, GLOBAL): (900, 901),
    ("code.MemAlloc(1)", GLOBAL, GLOBAL): (900, 901),
    ("code.EventQuery(event)", GLOBAL, THREAD_LOCAL): (0, 0),
    ("code.EventQuery(event)", THREAD_LOCAL, GLOBAL): (0, 0),
    ("code.EventQuery(event)", GLOBAL, RELAXED): (0, 0),
}


def test_a_forbidden_call_in_another_thread_invalidates_a_capture():
    program = f"""
        from concurrent.futures import ThreadPoolExecutor
        Mode = driver.CUstreamCaptureMode
        def attempt(call, mode):
            cu.CtxSetCurrent(first)
            cu.ThreadExchangeStreamCaptureMode(Mode(mode))
            return eval(call)
        for call, of_capture, of_thread in {list(DURING_A_CAPTURE)}:
            cu.EventRecord(event, stream), cu.StreamSynchronize(stream)
            cu.StreamBeginCapture(stream, Mode(of_capture))
            with ThreadPoolExecutor(1) as thread:
                result = thread.submit(attempt, call, of_thread).result()
            print((result, code.StreamEndCapture(stream)))
    """
    assert output(program).splitlines() == list(map(str, DURING_A_CAPTURE.values()))


@pytest.mark.parametrize(
    "call",
    [
        "grant(memory, 0)",
        "cu.MemUnmap(memory, 2 * MIB)",
        "cu.MemFree(a)",
        "cu.MemHostUnregister(page)",
        "[cu.MemsetD8Async(a, 0, 1, stream) for _ in range(1024)]",
    ],
)
def test_some_calls_wait_for_running_work(call):
    output(f"""
        memory = mapped(0)
        cu.MemHostRegister(page, 64, 0)
        cu.StreamWaitValue32(stream, pinned, 1, 0)
        caller = threading.Thread(target=inside, args=[first, lambda: {call}])
        caller.start(), caller.join(0.2)
        assert caller.is_alive()
        ctypes.c_uint32.from_address(pinned).value = 1
        caller.join(30)
        assert not caller.is_alive()
    """)


def test_memory_counts_as_used_while_a_socket_holds_its_descriptor():
    program = """
        free, (ours, theirs) = cu.MemGetInfo()[0], socket.socketpair()
        descriptor = cu.MemExportToShareableHandle(handle := shareable(0), FD, 0)
        socket.send_fds(ours, [b"."], [descriptor])
        cu.MemRelease(handle), os.close(descriptor)
        print(free - cu.MemGetInfo()[0])
        theirs.close()
        print(free - cu.MemGetInfo()[0])
    """
    assert output(program).split() == [str(2 << 20), "0"]


def test_copies_of_every_form_deliver():
    output("""
        assert 0 not in read(int(cu.MemAlloc(7 << 30)) + (6 << 30))
        data = bytearray(range(64))
        stand_in.pause()
        cu.MemcpyHtoDAsync(a, data, 64, stream)
        data[:] = bytes(64)  # a pageable source has been read by now
        stand_in.resume()
        shape = dict(WidthInBytes=2, Height=2, Depth=2, srcXInBytes=1)
        assert pitched(b, a, srcPitch=8, srcHeight=4, dstPitch=2, dstHeight=2, **shape) == 0
        joined = mapped(0, pieces=2)
        assert grant(joined, 0, pieces=2) == 0
        seam = joined + 2 * MIB - 4
        assert batch([(seam, b, 8), (seam + 8, a + 62, 2)], stream) == 0
        cu.StreamSynchronize(stream)
        assert list(read(seam, 10)) == [1, 2, 9, 10, 33, 34, 41, 42, 62, 63]
        assert stand_in.pageable_copies() == 3
    """)


def test_a_device_pointer_faults():
    assert launch("ctypes.string_at(a, 1)").returncode == -signal.SIGSEGV


# Each mistake is a program whose last line gives the result code.
MISTAKES = {
    "in_child(lambda: code.Init(0))": 3,
    "cu.CtxPopCurrent(); code.MemAlloc(1)": 201,
    "cu.CtxPopCurrent(); code.StreamCreate(0)": 201,
    "cu.CtxPopCurrent(); code.MemcpyAsync(b, a, 1, stream)": 201,
    "cu.DevicePrimaryCtxRelease(0); code.EventCreate(0)": 709,
    "code.DevicePrimaryCtxRelease(2)": 201,
    "cu.CtxEnablePeerAccess(second, 0); code.CtxEnablePeerAccess(second, 0)": 704,
    "code.CtxEnablePeerAccess(first, 0)": 201,
    "code.CtxEnablePeerAccess(second, 1)": 1,
    "[code.CtxEnablePeerAccess(cu.DevicePrimaryCtxRetain(n), 0) for n in range(1, 10)][8]": 711,
    "code.CtxDisablePeerAccess(second)": 705,
    "code.DeviceGetP2PAttribute(driver.CUdevice_P2PAttribute(2), 0, 0)": 101,
    "code.EventRecord(inside(second, lambda: cu.EventCreate(0)), stream)": 400,
    "code.EventElapsedTime(event, event)": 400,
    "e = cu.EventCreate(2); cu.EventRecord(e, 0); code.EventElapsedTime(e, e)": 400,
    "stand_in.pause(); cu.EventRecord(event, 0); code.EventElapsedTime(event, event)": 600,
    "code.EventCreate(4)": 1,
    "batch([(b, a, 1)], 0)": 1,
    "batch([(b, a, 1)], stream, order=0)": 1,
    "code.MemAlloc(0)": 1,
    "code.MemAlloc(8 << 30)": 2,
    "code.MemFree(a + 1)": 1,
    "cu.MemFree(a); code.MemFree(a)": 1,
    "cu.MemFree(a); code.MemcpyAsync(b, a, 1, stream)": 1,
    "code.MemcpyAsync(b, a + 1, 64, stream)": 1,
    "pitched(b, a, WidthInBytes=4, Height=2, srcPitch=3, dstPitch=4)": 1,
    "pitched(b, a, WidthInBytes=4, Height=1, srcPitch=1 << 31)": 1,
    "code.MemHostRegister(page, 0, 0)": 1,
    "cu.MemHostRegister(page, 9, 0); code.MemHostRegister(page + 8, 9, 0)": 712,
    "cu.MemHostRegister(page + 8, 8, 0); code.MemcpyAsync(a, page, 16, stream)": 1,
    "cu.MemHostRegister(page, 64, 8); code.MemcpyAsync(page, a, 64, stream)": 1,
    "ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), 1, 1); code.MemHostRegister(page, 1, 0)": 1,
    "code.MemHostUnregister(page)": 713,
    "code.PointerGetAttribute(driver.CUpointer_attribute(2), page)": 1,
    "code.MemCreate(MIB, properties(0), 0)": 1,
    "code.MemMap(cu.MemAddressReserve(2 * MIB, 0, 0, 0), 2 * MIB, 0, shareable(0, 4 * MIB), 0)": 1,
    "code.MemExportToShareableHandle(cu.MemCreate(2 * MIB, properties(0), 0), FD, 0)": 1,
    "code.MemExportToShareableHandle(shareable(0), driver.CUmemAllocationHandleType(8), 0)": 801,
    "f = ctypes.CDLL(None).memfd_create(b'', 0); os.truncate(f, 2 * MIB); "
    "code.MemImportFromShareableHandle(f, FD)": 1,
    "code.MemImportFromShareableHandle(999, FD)": 1,
    "code.MemRetainAllocationHandle(a)": 1,
    "code.MemUnmap(mapped(0), MIB)": 1,
    "code.MemAddressFree(mapped(0), 2 * MIB)": 1,
    "code.MemcpyAsync(mapped(0), a, 1, stream)": 1,
    "m = mapped(1); grant(m, 1); code.MemcpyAsync(m, a, 1, stream)": 1,
    "cu.StreamBeginCapture(stream, driver.CUstreamCaptureMode(0)); code.StreamQuery(stream)": 900,
    "call_from_host_function()": 800,
    "cu.CtxPopCurrent(); code.PointerGetAttribute(driver.CUpointer_attribute(2), a)": 201,
    "code.EventRecord(event, inside(stand_in.green_context(0), lambda: cu.StreamCreate(1)))": 400,
}


def test_misuse_gets_the_drivers_error():
    program = f"""
        assert code.DeviceGetCount() == 3

        def call_from_host_function():
            seen = []
            function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.append(code.Init(0)))
            pointer = ctypes.cast(function, ctypes.c_void_p).value
            cu.LaunchHostFunc(stream, driver.CUhostFn(pointer), 0)
            cu.StreamSynchronize(stream)
            return seen[0]

        def commit(mistake):  # in a child that was forked before cuInit, and so starts afresh
            before, _, last = mistake.rpartition("; ")
            exec({TWO_GPUS!r} + before, globals())
            print(eval(last), flush=True)
            return 0

        for mistake in {list(MISTAKES)!r}:
            assert in_child(lambda: commit(mistake)) == 0, mistake
    """
    results = map(int, output(program, "--gpus", "10", setup="").split())
    assert dict(zip(MISTAKES, results, strict=True)) == MISTAKES


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("batch([(b, a, 8), (pinned, b + 7, 8)], stream)", "depend on each other"),
        ("cu.MemcpyAsync(a + 1, a, 8, stream)", "overlap"),
        ("cu.StreamDestroy(stream); cu.StreamQuery(stream)", "destroyed or unknown stream"),
        ("cu.EventDestroy(event); cu.EventQuery(event)", "destroyed or unknown event"),
        ("stand_in.pause(); cu.MemcpyAsync(b, a, 8, stream); cu.MemFree(a)", "queued work"),
        ("cu.MemHostRegister(page, 8, 0); pages.close(); cu.MemHostUnregister(page)", "unmapped"),
    ],
)
def test_misuse_that_a_real_driver_would_miss_aborts(mistake, complaint):
    ended = launch(mistake)
    assert ended.returncode == -signal.SIGABRT
    assert ended.stderr.startswith("stand-in driver: ")
    assert complaint in ended.stderr


def test_leaks_are_reported_once_though_work_is_pending_and_a_thread_waits():
    ended = launch("""
        mapped(0), cu.MemHostRegister(page, 100, 0), cu.MemFree(b), cu.EventDestroy(event)
        assert stand_in.live()["allocations"] == 3 and stand_in.pinned_bytes() == 164
        cu.StreamWaitValue32(stream, pinned, 1, 0)
        threading.Thread(target=code.StreamSynchronize, args=[stream], daemon=True).start()
        in_child(lambda: 0)
        raise SystemExit(7)
    """)
    leaks = "address ranges: 1, allocations: 3, host registrations: 1, mappings: 1, streams: 1"
    assert (ended.returncode, ended.stderr) == (7, f"stand-in driver: leaked {leaks}\n")


def test_the_nth_call_fails_once_and_without_effect():
    program = """
        assert not stand_in.initialized()
        assert [code.Init(0), code.DeviceGetCount(), code.DeviceGetCount()] == [0, 999, 0]
        cu.CtxPushCurrent(cu.DevicePrimaryCtxRetain(1))
        stand_in.pause()
        cu.EventRecord(event := cu.EventCreate(0), 0)
        stand_in.fail_call(2)
        assert [code.EventQuery(event), code.EventDestroy(event), code.MemAlloc(1)] == [600, 0, 2]
        assert (stand_in.failed_call(), stand_in.calls("cuMemAlloc")) == ("cuMemAlloc", 1)
        assert (stand_in.live(), stand_in.contexts()) == ({}, [1])
    """
    ended = launch(program, "--fail", "2", setup="")
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_sticky_error_ends_the_waits_of_its_context_alone():
    output("""
        cu.StreamWaitValue32(stream, pinned, 1, 0)
        threading.Thread(target=stand_in.poison, args=[0]).start()
        assert code.StreamSynchronize(stream) == code.EventQuery(event) == code.MemAlloc(1) == 700
        assert inside(second, lambda: read(far, 1)) == bytes([3])
    """)


@pytest.mark.parametrize(
    ("mode", "settings", "expected"),
    [
        ("ok", {}, "1 0 0 [1, 1, 1] 2"),
        ("ok", {"STAND_IN_BAD_COPY": "2"}, "1 0 0 [1, 1, 0] 2"),
        ("none", {}, "0 217 101 [1, 1, 1] 0"),
        ("zeros", {}, "1 0 0 [1, 0, 0] 2"),
    ],
)
def test_peer_links(mode, settings, expected):
    program = """
        def send(target):
            cu.MemcpyPeerAsync(target, second, a, first, 1, stream)
            cu.StreamSynchronize(stream)
            return inside(second, lambda: read(target, 1)[0])

        grant(mapping := mapped(1), 1)
        staged = send(mapping)
        print(cu.DeviceCanAccessPeer(0, 1), code.CtxEnablePeerAccess(second, 0), grant(mapping, 0),
              [staged, send(far), send(mapping)], stand_in.peer_copies())
    """
    assert output(program, "--p2p", mode, **settings) == expected


def test_shared_memory_outlives_its_exporter_and_stays_on_its_gpu():
    program = """
        def start(visible):
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            cu.Init(0)
            cu.CtxPushCurrent(cu.DevicePrimaryCtxRetain(0))

        def export_and_die():
            start("1")
            grant(memory := view(handle := shareable(0)), 0)
            cu.MemsetD8(memory, 7, 2)
            cu.CtxSynchronize()
            socket.send_fds(sender, [b"."], [cu.MemExportToShareableHandle(handle, FD, 0)])
            os.kill(os.getpid(), signal.SIGKILL)

        sender, receiver = socket.socketpair()
        assert in_child(export_and_die) == -signal.SIGKILL
        (file,) = socket.recv_fds(receiver, 1, 1)[1]
        assert in_child(lambda: start("0") or code.MemImportFromShareableHandle(file, FD)) == 101

        start("2,0,1")
        handle = cu.MemImportFromShareableHandle(file, FD)
        os.close(file)
        assert cu.MemGetAllocationPropertiesFromHandle(handle).location.id == 2
        again = cu.MemImportFromShareableHandle(cu.MemExportToShareableHandle(handle, FD, 0), FD)
        views = [view(handle), view(handle), view(again)]
        cu.MemRelease(handle)
        assert stand_in.live() == {"allocations": 1, "mappings": 3, "address ranges": 3}
        assert code.MemsetD8(views[0], 8, 1) == 1
        assert [grant(each, 0) for each in views] == [0, 0, 0]
        cu.MemsetD8(views[0], 8, 1)
        assert [list(read(each, 2)) for each in views] == [[8, 7]] * 3
    """
    output(program, "--gpus", "3", setup="")


def test_an_export_loses_no_queued_work_and_leaves_no_descriptor():
    output("""
        descriptors, size = len(os.listdir("/proc/self/fd")), 16 * MIB
        for value in range(10):
            grant(memory := view(handle := shareable(0, size), size), 0, pieces=8)
            cu.MemRelease(handle)
            assert len(os.listdir("/proc/self/fd")) == descriptors
            for piece in reversed(range(16)):
                cu.MemsetD8Async(memory + piece * MIB, value, MIB, stream)
            read(a)  # lets the worker get going
            assert int(cu.MemRetainAllocationHandle(memory + 5)) == int(handle)
            file = cu.MemExportToShareableHandle(handle, FD, 0)
            assert not os.get_inheritable(file)
            grant(alias := view(imported := cu.MemImportFromShareableHandle(file, FD), size), 0, 8)
            cu.StreamSynchronize(stream)
            assert read(alias, size).count(value) == size
            os.close(file), cu.MemRelease(handle), cu.MemRelease(imported)
            cu.MemUnmap(memory, size), cu.MemUnmap(alias, size)
        assert len(os.listdir("/proc/self/fd")) == descriptors
    """)


def test_a_hanging_link_stops_only_its_stream():
    program = """
        cu.CtxEnablePeerAccess(second, 0)
        cu.MemcpyAsync(far, a, 64, stream)
        assert all(read(b, 1) == bytes([2]) for _ in range(100))
        assert code.StreamQuery(stream) == 600
    """
    output(program, "--p2p", "hang")


@pytest.mark.parametrize(
    ("version", "expected"), [("12000", "0 0 1"), ("12080", "1 1 1"), ("13000", "1 2 2")]
)
def test_a_driver_offers_only_the_signatures_of_its_time(version, expected):
    program = """
        now = cu.DriverGetVersion()
        assert code.GetProcAddress(b"cuInit", now + 10, 0) == 1
        for name in b"cuCtxRecordEvent", b"cuMemcpyBatchAsync", b"cuCtxSynchronize":
            found = {int(cu.GetProcAddress(name, v, 0)[0]) for v in range(12000, now + 1, 10)}
            print(len(found - {0}), end=" ")
    """
    assert output(program, "--driver", version, setup="") == expected


def test_nvml_sees_the_gpus_that_cuda_hides():
    pytest.importorskip("pynvml")
    program = """
        import uuid, pynvml as nvml
        nvml.nvmlInit()
        gpus = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
        os.environ["CUDA_VISIBLE_DEVICES"] = f"3,{nvml.nvmlDeviceGetUUID(gpus[1])[:8]},9,0"
        cu.Init(0)
        for device in range(cu.DeviceGetCount()):
            name = f"GPU-{uuid.UUID(bytes=bytes(cu.DeviceGetUuid(device).bytes))}"
            gpu = nvml.nvmlDeviceGetHandleByUUID(name)
            bus_id = cu.DeviceGetPCIBusId(13, device)[:12].decode()
            assert nvml.nvmlDeviceGetPciInfo(gpu).busId == "0000" + bus_id
            assert nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, 5) == 2
            level = nvml.nvmlDeviceGetTopologyCommonAncestor(gpu, gpus[0])
            print(nvml.nvmlDeviceGetIndex(gpu), level)
    """
    assert output(program, "--gpus", "4", setup="", STAND_IN_NVLINKS="6") == "3 30\n1 10"


@pytest.mark.parametrize("options", [("--gpus", "17"), ("--p2p", "slow"), ("--fast",)])
def test_a_bad_option_is_refused_in_one_line(options):
    ended = launch("", *options)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
