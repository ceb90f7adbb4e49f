"""--cpu: emulates streams, events and the current device. All work is done synchronously."""

from __future__ import annotations

import time
from typing import Any

from distdebug.rank.core.patching import loaded_torch
from distdebug.rank.devices import device_tags
from distdebug.rank.devices.interception import index_of, is_gpu


class Event:
    """An emulated CUDA event, which holds only the time at which it was recorded."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("both events must be recorded before their elapsed time is asked")
        return 1000 * (end_event._recorded_at - self._recorded_at)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """Return at once: the emulated GPU never has work pending."""

    synchronize = wait


class Stream:
    """An emulated CUDA stream, which has a device and a priority but never any pending work."""

    cuda_stream = 0

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: object) -> None:
        index = index_of(device)
        self.device_index = device_tags.current() if index is None else index
        self.priority = priority
        self._outer: list[Stream] = []

    @property
    def device(self) -> Any:
        return loaded_torch().device("cuda", self.device_index)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        """Return at once: the emulated GPU never has work pending."""

    wait_event = wait_stream = synchronize

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())


class DeviceScope:
    """Emulates `torch.cuda.device`: sets this thread's current GPU for a `with` block."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._outer = device_tags.current()
        set_device(self._device)

    def __exit__(self, *_: object) -> None:
        device_tags.set_current(self._outer)


_default = _current = Stream(0)


def default_stream(device: object = None) -> Stream:
    return _default


def current_stream(device: object = None) -> Stream:
    return _current


def set_stream(stream: Stream) -> None:
    global _current
    _current = stream


def set_device(device: Any) -> None:
    if is_gpu(device) and (index := index_of(device)) is not None and index >= 0:
        device_tags.set_current(index)
