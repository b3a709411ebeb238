"""A cap on the memory of each process of a program, enforced as a container's is: by killing the process.

A control group needs root, and `RLIMIT_AS` and `RLIMIT_DATA` count address space that is never touched,
such as the stack of every thread. So this watches each process's peak resident size. The kernel keeps
that peak, so a spike between two looks is not missed.
"""

import contextlib
import re
import threading
from pathlib import Path

import psutil

MIB = 1 << 20


class MemoryCap:
    """Caps each process of a running `Worker` or other `Process`, those that it starts later too.

    with MemoryCap(worker) as cap:    # the block fails if a process passed 512 MiB
        ...
    assert cap.peak < 300e6           # the most bytes that any one process has held since it started
    """

    def __init__(self, program, limit=512 * MIB):
        self._first, self._limit = psutil.Process(program.child.pid), limit
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.peak = 0

    def __enter__(self):
        self._watcher.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._watcher.join()
        self._look()
        assert self.peak <= self._limit, (
            f"a process was killed: it held {self.peak // MIB} MiB, and the cap is {self._limit // MIB} MiB"
        )

    def _watch(self):
        while not self._done.wait(0.1):
            self._look()

    def _look(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._first, *self._first.children(recursive=True)]:
                peak = _peak_bytes(process.pid)
                self.peak = max(self.peak, peak)
                if peak > self._limit:
                    process.kill()


def _peak_bytes(pid):
    """0 for a process that has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0
