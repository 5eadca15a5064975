"""Takes several devices through the same steps at once."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager

from deploykit.support import progress

Step = Callable[[], object]

# For a device to reach its next chunk, and to clear up.
_SECONDS_TO_STOP = 5


class Worker:
    """One thread for the life of a device's session. A dead link cannot keep the program alive."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._steps: queue.SimpleQueue[tuple[Step, Future[object]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, step: Step) -> Future[object]:
        future: Future[object] = Future()
        self._steps.put((step, future))
        return future

    def finish(self) -> None:
        self._steps.put(None)

    def _serve(self) -> None:
        with progress.shown_by(self._checkpoint):
            for step, future in iter(self._steps.get, None):
                try:
                    future.set_result(step())
                except BaseException as error:
                    future.set_exception(error)

    @contextmanager
    def _checkpoint(self, description: str, total: int | None) -> Iterator[progress.Advance]:
        """Only the main thread hears Ctrl-C. The others learn of it as they report progress."""

        def advance(count: int) -> None:
            if self._stopping.is_set():
                raise KeyboardInterrupt

        advance(0)
        yield advance


class Workers:
    def __init__(self, count: int) -> None:
        self._stopping = threading.Event()
        self._workers = [Worker(self._stopping) for _ in range(count)]

    def run(self, description: str, steps: Sequence[Step]) -> None:
        """Each worker takes its own of the steps. It returns when all have ended."""
        futures = self._submit(steps)
        with progress.step(description):
            wait(futures)
        for future in futures:
            future.result()

    def stop(self, last_steps: Sequence[Step]) -> None:
        self._stopping.set()
        futures = self._submit(last_steps)
        for worker in self._workers:
            worker.finish()
        wait(futures, _SECONDS_TO_STOP)

    def _submit(self, steps: Sequence[Step]) -> list[Future[object]]:
        return [worker.submit(step) for worker, step in zip(self._workers, steps, strict=True)]
