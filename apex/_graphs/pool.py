"""All that touches CUDA: graphs that share one pool of memory. The tests put a stand-in for it on the CPU."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._graphs import refusal
from apex._graphs.members import replaced
from apex._ops.capture import is_capturing

#: The allocator may still point at a graph whose capture failed.
_FAILED: list[torch.cuda.CUDAGraph] = []


class Graph:
    def __init__(self, generator: torch.Generator) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.generator = generator
        #: Where the generator stood at the last replay, if `is_redrawn`.
        self.start: Tensor | None = None
        self.is_redrawn = False
        #: The graph whose random numbers this one draws again, as checkpointing's backward does.
        self.redraws: Graph | None = None

    def __call__(self) -> None:
        if self.is_redrawn:
            self.start = self.generator.get_state()
        if self.redraws is None or self.redraws.start is None:
            self.graph.replay()
            return
        resumed = self.generator.get_state()
        self.generator.set_state(self.redraws.start)
        self.graph.replay()
        self.generator.set_state(resumed)


class _Span:
    """Bytes of a pool. A tensor made from it owns nothing, but keeps the pool from being freed."""

    def __init__(self, address: int, size: int, anchor: object) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        self.anchor = anchor


class Pool:
    """One graph's results last only until the next replay, so all can use the same memory."""

    device_type = "cuda"
    is_available = staticmethod(torch.cuda.is_available)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._id = torch.cuda.graph_pool_handle()
        self._anchor = _tiny_graph(device, self._id)
        self._spans: list[range] = []
        self._open: Graph | None = None

    @staticmethod
    def is_capturing() -> bool:
        return is_capturing()

    @staticmethod
    def trim() -> None:
        """Hands cached memory back to the driver. A pool cannot use it."""
        torch.cuda.empty_cache()

    @staticmethod
    def generator(device: torch.device) -> torch.Generator:
        return torch.cuda.default_generators[device.index]

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Graphs begin and end inside this. An error leaves CUDA usable, but not the pool."""
        torch.cuda.synchronize(self.device)
        self.trim()
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # destroying an old graph would spoil the capture
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(torch.cuda.device(self.device))
            stack.enter_context(torch.cuda.stream(_stream(self.device)))
            stack.enter_context(self._following_redraws())
            try:
                yield
            finally:
                self._abandon()
                torch.cuda.synchronize(self.device)
        own = (each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) == tuple(self._id))
        self._spans = [range(each["address"], each["address"] + each["total_size"]) for each in own]

    def begin(self) -> None:
        graph = Graph(self.generator(self.device))
        # Other threads, such as a loader's or NCCL's watchdog, may go on calling CUDA.
        graph.graph.capture_begin(self._id, capture_error_mode="thread_local")
        self._open = graph

    def end(self) -> Graph | None:
        """None if nothing was launched."""
        graph = self._open
        assert graph is not None
        if graph.redraws:  # torch tells a graph where the generator stands only if the graph advances it
            torch.rand(1, device=self.device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            graph.graph.capture_end()
        self._open = None
        return None if any("Graph is empty" in str(each.message) for each in caught) else graph

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, without keeping later captures from using it. Call it between graphs."""
        storage = tensor.untyped_storage()
        if not tensor.numel():
            return torch.empty_like(tensor, requires_grad=False)
        span = torch.as_tensor(_Span(storage.data_ptr(), storage.nbytes(), (self._anchor,)), device=self.device)
        blank = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return blank.set_(span.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def owns(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return any(address in span for span in self._spans)

    def is_in_the_way(self) -> bool:
        """Whether an eager step as large as the graphs might not fit beside them."""
        size, (free, _) = sum(map(len, self._spans)), torch.cuda.mem_get_info(self.device)
        if free > 1.1 * size:
            return False
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device) - size
        return free + cached < 1.1 * size

    def _abandon(self) -> None:
        if self._open is None:
            return
        graph, self._open = self._open.graph, None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                graph.capture_end()
        except RuntimeError:  # torch gave up before it told the allocator and the generator
            _FAILED.append(graph)
            with contextlib.suppress(RuntimeError):  # later versions tell the allocator first
                _torch.end_allocating_to_pool(self.device.index, self._id)
                _torch.release_pool(self.device.index, self._id)
            _tiny_graph(self.device, None)

    @contextlib.contextmanager
    def _following_redraws(self) -> Iterator[None]:
        """Under capture a generator's state counts from the graph's start, so a later graph must start there too."""
        get_state, set_state = torch.cuda.get_rng_state, torch.cuda.set_rng_state
        saved: dict[int, tuple[Tensor, Graph | None]] = {}

        def save(*args: Any, **kwargs: Any) -> Tensor:
            state = get_state(*args, **kwargs)
            saved[id(state)] = state, self._open
            return state

        def restore(state: Tensor, *args: Any, **kwargs: Any) -> None:
            _, origin = saved.get(id(state), (None, None))
            if self._open is not None and origin is not self._open:
                if origin is None or self._open.redraws not in (None, origin):
                    raise refusal.here(
                        "sets the random generator to a state that a replay cannot find again; move it out"
                    )
                self._open.redraws, origin.is_redrawn = origin, True
            set_state(state, *args, **kwargs)

        def seed(_: int) -> None:
            raise refusal.here("seeds the random generator, which a replay would not; do that outside the step")

        with contextlib.ExitStack() as stack:
            stand_ins = {"get_rng_state": save, "set_rng_state": restore, "manual_seed": seed, "manual_seed_all": seed}
            for name, function in stand_ins.items():
                stack.enter_context(replaced(torch.cuda, name, function))
            yield


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The stream of all captures. cuBLAS keeps workspaces for each stream and thread, which must lie outside pools."""
    stream = torch.cuda.Stream(device)
    with (
        torch.cuda.stream(stream),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cuda", enabled=False),
    ):
        x = torch.zeros(16, 16, dtype=torch.float16, device=device, requires_grad=True)

        def multiply(_: Any = None) -> None:
            torch.addmm(x[0], x, x).mm(x)

        multiply()
        y = x.sum()
        y.register_hook(multiply)  # on autograd's thread
        torch.autograd.grad(y, x)
    stream.synchronize()
    return stream


def _tiny_graph(device: torch.device, pool: Any) -> torch.cuda.CUDAGraph:
    """It keeps a pool alive. Capturing it also takes the generator out of a failed capture."""
    graph = torch.cuda.CUDAGraph()
    # The generator's own tensors are made here, and are written to in any mode.
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)), torch.inference_mode(False):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        torch.ones(1, device=device)
        graph.capture_end()
    return graph
