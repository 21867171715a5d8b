"""A function's launches as a CUDA graph, which runs beside the caller's stream."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from .native import binding

# Freeing a graph's memory waits for the device, which would spoil another's capture.
_capture_lock = threading.RLock()


class Graph:
    """Nothing runs until `start`. `result` is the function's, and each replay writes it again."""

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self.result: Any = None
        self._device, self._stream = device, torch.cuda.Stream(device)
        with _capture_lock:
            try:
                self._graph = self._capture(function)
            except torch.OutOfMemoryError:
                # During a capture, torch cannot give up the memory that it has cached.
                torch.cuda.empty_cache()
                self._graph = self._capture(function)

    def _capture(self, function: Callable[[], Any]) -> Any:
        def launches() -> None:
            try:
                self.result = function()
            except Exception as error:
                # Their tensors would keep the graph's memory from going back to the device.
                traceback.clear_frames(error.__traceback__)
                raise

        return binding.capture(self._device.index, torch.cuda.graph_pool_handle(), launches)

    def start(self) -> None:
        """Replays, after all the work that the current stream has been given so far."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            self._graph.replay()

    def join(self) -> None:
        """The current stream waits for the replay, and the host does not."""
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def close(self) -> None:
        self.join()
        torch.cuda.current_stream(self._device).synchronize()
        with _capture_lock:
            self.result = None
            self._graph = None


class Repeated:
    """For the host reference, which has no graphs. It calls the function for each replay."""

    def __init__(self, function: Callable[[], Any]) -> None:
        # As with a capture, a function that raises does so here.
        self.result, self._function, self._has_run = function(), function, True

    def start(self) -> None:
        if not self._has_run:
            self.result = self._function()
        self._has_run = False

    def join(self) -> None:
        pass

    def close(self) -> None:
        del self.result, self._function


def capture(function: Callable[[], Any], device: torch.device) -> Graph | Repeated:
    """The function's inputs must already hold the first replay's values."""
    return Graph(function, device) if device.type == "cuda" else Repeated(function)
