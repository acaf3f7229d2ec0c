"""Runs GPU benchmark jobs: all compile and check at once, then each is timed on an idle GPU."""

import dataclasses
import multiprocessing
import os
import queue
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Row = dict[str, Any]


@dataclasses.dataclass
class Case:
    """One cell of a table. `check` raises if the result is wrong, and may return its error."""

    labels: Row
    check: Callable[[], float | None]
    microseconds: Callable[[], float]


Job = Callable[[], Iterable[Case]]  # It runs in a process of its own, so it must pickle.


def run(jobs: Sequence[Job], prepare_seconds: float = 600, time_seconds: float = 40) -> list[Row]:
    """Each case's labels, with ``us`` and ``error``, or with ``failure``."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TEARDOWN_CUPTI"] = "0"
    spawn, start = multiprocessing.get_context("spawn"), time.monotonic()
    results, workers = spawn.Queue(), []
    for job in jobs:
        ready, turn, done = spawn.Event(), spawn.Event(), spawn.Event()
        process = spawn.Process(target=_work, args=(job, ready, turn, done, results))
        process.start()
        workers.append((job, process, ready, turn, done))
    for _, process, ready, _, _ in workers:
        if not _wait(ready, process, start + prepare_seconds):
            process.kill()
    print(f"Prepared in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    rows = []
    for job, process, _, turn, done in workers:
        if process.is_alive():
            turn.set()
        if not _wait(done, process, time.monotonic() + time_seconds):
            rows.append({"job": str(job)[:200], "failure": "it crashed or ran out of time"})
            process.kill()
    while True:
        try:
            rows.append(results.get(timeout=0.5))
        except queue.Empty:
            break
    for _, process, *_ in workers:
        process.kill()
    print(f"Done in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    return rows


def _wait(event: Any, process: Any, deadline: float) -> bool:
    while process.is_alive() and not event.is_set() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(event.is_set())


def _work(job: Job, ready: Any, turn: Any, done: Any, results: Any) -> None:
    checked = []
    for case in job():
        try:
            checked.append((case, case.check()))
        except Exception:
            results.put(case.labels | {"failure": traceback.format_exc()[-300:]})
    ready.set()
    turn.wait()
    for case, error in checked:
        results.put(case.labels | {"us": round(case.microseconds(), 2), "error": error})
    done.set()
    time.sleep(3600)  # Freeing this process's memory now would disturb the next one's timing.


def require(error: float, limit: float) -> float:
    if not error <= limit:  # NaN fails too.
        raise AssertionError(f"The error is {error:.3g}; the limit is {limit:.3g}.")
    return error
