"""A decoding step as a CUDA graph. Its thousand small kernels take a GPU far less time to run than Python to launch."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Work = Callable[[], Tensor]


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.graph: torch.cuda.CUDAGraph | None = None  # the latest, whose memory the next one takes over

    def record(self, work: Work) -> Work:
        """A faster `work`, good until the next is recorded. Work that cannot be recorded comes back as it is.

        The work must do no harm when repeated, and what changes between calls must change inside its tensors.
        """
        if self.stream is None:
            return work
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            if self.graph is None and _waits_for_the_gpu(work):
                self.stream.synchronize()
                self.stream = None
                return work
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self.graph.pool() if self.graph else None, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.graph = graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _waits_for_the_gpu(work: Work) -> bool:
    """Whether Python reads a value on the way, as some experts' routers and position encodings do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("synchronizing CUDA operation" in str(warning.message) for warning in caught)
