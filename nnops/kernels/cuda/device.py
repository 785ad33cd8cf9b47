"""The card, through NVIDIA's driver: its memory, and graphs of launches on one stream."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from nnops import settings
from nnops.errors import EngineError
from nnops.kernels.cuda import compiler
from nnops.kernels.cuda.compiler import Source

OLDEST_ARCHITECTURE = 75
ALIGNMENT = 256  # of every allocation's start and end, in bytes


def out_of_memory() -> MemoryError:
    return MemoryError("there is not enough memory on the GPU for this step; nothing was assigned")


def _result(returned: tuple[Any, ...]) -> Any:
    if not (status := returned[0]):
        return returned[-1]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise out_of_memory()
    raise EngineError(f"the GPU's driver failed with {status.name}")


class Node(NamedTuple):
    """A launch within a graph, which starts once the earlier ones listed in `after` are done."""

    source: Source
    blocks: int
    threads: int
    shared_bytes: int
    is_cooperative: bool  # so that all its blocks run at once, and may wait for each other
    cluster: int  # so many blocks run at once, and may write to each other's shared memory
    arguments: Sequence[int]
    after: Sequence[int]


class Device:
    """The first visible card. Use it inside `with device:`, and from one thread at a time."""

    def __init__(self) -> None:
        try:
            started = driver.cuInit(0)
        except RuntimeError as error:
            raise EngineError("NVIDIA's driver is not installed") from error
        _result(started)
        handle = _result(driver.cuDeviceGet(0))

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _result(driver.cuDeviceGetAttribute(key, handle))

        self.name = _result(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        if self.architecture < OLDEST_ARCHITECTURE:
            raise EngineError(f"the {self.name} has compute capability {major}.{minor}, below 7.5")
        if _result(driver.cuDriverGetVersion()) // 1000 < (needed := compiler.version()[0]):
            raise EngineError(f"the GPU's driver is too old for CUDA {needed}")
        self.bytes = _result(driver.cuDeviceTotalMem(handle))
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._process = os.getpid()
        self._context = _result(driver.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[Source, Any] = {}
        self.moves = 0  # how often any `Memory` has had a new address
        with self:
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._stream = _result(driver.cuStreamCreate(flags))
            self._mark = _result(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise EngineError("a forked process cannot use its parent's GPU; start it with spawn")
        _result(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        driver.cuCtxPopCurrent()

    def mark(self) -> None:
        _result(driver.cuEventRecord(self._mark, self._stream))

    def wait_for_mark(self) -> None:
        _result(driver.cuEventSynchronize(self._mark))

    def wait(self) -> None:
        _result(driver.cuStreamSynchronize(self._stream))

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Between any two addresses, on the card or the host, after all that has been launched."""
        if nbytes:
            _result(driver.cuMemcpyAsync(to, source, nbytes, self._stream))
        self.wait()

    def allocate(self, nbytes: int, on_host: bool) -> tuple[int, Callable[[], Any]]:
        """An address, and what frees it. Kernels can reach the host's memory at that address."""
        address = int(_result((driver.cuMemAllocHost if on_host else driver.cuMemAlloc)(nbytes)))
        free = driver.cuMemFreeHost if on_host else driver.cuMemFree
        return address, functools.partial(self._release, free, address)

    def _release(self, free: Callable[[Any], Any], handle: Any) -> None:
        if os.getpid() == self._process:
            with self:
                driver.cuStreamSynchronize(self._stream)
                free(handle)

    def load(self, sources: Iterable[Source]) -> None:
        missing = [source for source in dict.fromkeys(sources) if source not in self._functions]
        build = functools.partial(compiler.machine_code, architecture=self.architecture)
        with ThreadPoolExecutor(settings.current().threads) as pool:
            for source, code in zip(missing, pool.map(build, missing), strict=True):
                module = _result(driver.cuModuleLoadData(code))
                function = _result(driver.cuModuleGetFunction(module, source.name.encode()))
                self._allow_all_shared_memory(function)
                self._functions[source] = function

    def _allow_all_shared_memory(self, function: Any) -> None:
        keys = driver.CUfunction_attribute
        fixed = driver.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        limit = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _result(driver.cuFuncSetAttribute(function, limit, self.shared_bytes - _result(fixed)))

    def graph(self, nodes: Sequence[Node]) -> Callable[[], None]:
        """A function that starts these launches, and returns without waiting for them."""
        if not nodes:
            return lambda: None
        self.load(node.source for node in nodes)
        graph, added = _result(driver.cuGraphCreate(0)), []  # type: Any, list[Any]
        try:
            for node in nodes:
                added.append(self._add(graph, node, [added[i] for i in node.after]))
            instance = _result(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

        def launch() -> None:
            _result(driver.cuGraphLaunch(instance, self._stream))

        weakref.finalize(launch, driver.cuGraphExecDestroy, instance).atexit = False
        return launch

    def _add(self, graph: Any, node: Node, after: list[Any]) -> Any:
        function, launch = self._functions[node.source], driver.CUDA_KERNEL_NODE_PARAMS()
        words = np.array([0, *node.arguments], np.int64)
        words[0] = words.ctypes.data + 8  # the list of the kernel's parameters: its one struct
        launch.func, launch.kernelParams = function, words.ctypes.data
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = node.blocks, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = node.threads, 1, 1
        launch.sharedMemBytes = node.shared_bytes
        added = _result(driver.cuGraphAddKernelNode(graph, after, len(after), launch))
        if node.is_cooperative:
            (value := driver.CUkernelNodeAttrValue()).cooperative = 1
            key = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            _result(driver.cuGraphKernelNodeSetAttribute(added, key, value))
        if node.cluster > 1:
            size = (value := driver.CUkernelNodeAttrValue()).clusterDim
            size.x, size.y, size.z = node.cluster, 1, 1
            key = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            _result(driver.cuGraphKernelNodeSetAttribute(added, key, value))
        return added


@functools.cache
def first_device() -> Device:
    return Device()


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Memory:
    """Bytes on the card, or on the host for kernels to reach. Growing moves them."""

    def __init__(self, device: Device, on_host: bool = False) -> None:
        self.device, self._on_host = device, on_host
        self.address = self.capacity = 0
        self._owner: _Owner | None = None

    def reserve(self, nbytes: int, keep: int = 0) -> None:
        """The first `keep` bytes move along. The rest is freed first, so as to make room."""
        if nbytes <= self.capacity:
            return
        if nbytes >> 48:
            raise out_of_memory()
        if keep:
            (kept := Memory(self.device)).reserve(keep)
            self.device.copy(kept.address, self.address, keep)
        self.device.moves += 1
        self.address, self.capacity, self._owner = 0, 0, None
        address, free = self.device.allocate(aligned(nbytes), self._on_host)
        weakref.finalize(owner := _Owner(), free).atexit = False
        if keep:
            self.device.copy(address, kept.address, keep)
        self.address, self.capacity, self._owner = address, aligned(nbytes), owner

    def write(self, array: np.ndarray) -> None:
        array = np.asarray(array, order="C")
        self.reserve(array.nbytes)
        self.device.copy(self.address, array.ctypes.data, array.nbytes)

    def swap(self, other: "Memory") -> None:
        self.device.moves += 1
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def array(self, shape: Sequence[int], dtype: Any, offset: int = 0) -> np.ndarray:
        """A view of the host's memory, which the card uses until this grows."""
        kind = c_char * self.capacity
        memory: Any = kind.from_address(self.address) if self.capacity else kind()
        memory.owner = self._owner  # a view may outlive that, as in a traceback
        return np.ndarray(shape, dtype, memory, offset)


class _Owner:
    """An allocation is freed when this is."""
