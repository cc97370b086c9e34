"""The thread that parses answers and writes files, so that no request waits for either."""

import json
import logging
import math
import random
import threading
import time
from contextlib import suppress

from llmortem.record.call import Call
from llmortem.record.folder import Folder
from llmortem.record.options import MIB, Options
from llmortem.record.trace import iso_time, trace_line

log = logging.getLogger("llmortem.record")

_FLUSH_S = 0.5
_MOST_WAITING_BYTES = 32 * MIB
_BATCH_BYTES = MIB
_LAST_FLUSH_S = 4
_WARNING_INTERVAL_S = 60


class Writer:
    def __init__(self, folder: Folder, options: Options) -> None:
        self._folder, self._options = folder, options
        self._batch_bytes = min(_BATCH_BYTES, options.max_bytes // 10)
        self._lock, self._is_closing = threading.Lock(), threading.Event()
        self._calls: list[Call] = []
        self._scrapes: list[bytes] = []
        self._waiting_bytes = 0
        self._offered = self.written = self.dropped = self._dropped_and_noted = 0
        self._drop_reason = ""
        self._warned_at = -math.inf
        # A daemon, so that a disk that hangs cannot keep the process from ending.
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    def add_call(self, call: Call) -> None:
        with self._lock:
            self._offered += 1
            if self._waiting_bytes < _MOST_WAITING_BYTES:
                self._waiting_bytes += call.held_bytes
                self._calls.append(call)
                return
        self._drop(1, "the disk does not keep up")

    def add_scrape(self, scrape: bytes) -> None:
        with self._lock:
            if self._waiting_bytes < _MOST_WAITING_BYTES:
                self._waiting_bytes += len(scrape)
                self._scrapes.append(scrape)

    def close(self) -> None:
        self._is_closing.set()
        # The last flush may take as long as it keeps writing.
        written = -1
        while self._thread.is_alive() and written < self.written:
            written = self.written
            self._thread.join(_LAST_FLUSH_S)
        self.dropped = self._offered - self.written

    def _run(self) -> None:
        while not self._is_closing.wait(_FLUSH_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            calls, scrapes, taken_bytes = self._calls, self._scrapes, self._waiting_bytes
            self._calls, self._scrapes = [], []
        lines: list[bytes] = []
        size = 0
        for call in calls:
            if line := self._line(call):
                lines.append(line)
                size += len(line)
            if size >= self._batch_bytes:
                self._write(lines)
                lines, size = [], 0
        self._write(lines)
        for scrape in scrapes:
            # A lost scrape is a gap in the metrics, which `run` sees for itself.
            with suppress(OSError):
                self._folder.append("metrics", scrape)
        with self._lock:
            self._waiting_bytes -= taken_bytes

    def _line(self, call: Call) -> bytes | None:
        try:
            may_thin = random.random() >= self._options.sample
            return trace_line(call, keeps_prompts=self._options.keeps_prompts, may_thin=may_thin)
        # One odd answer must not end the recording. The error's text is left out, since it may quote the call.
        except Exception as error:
            self._drop(1, f"llmortem failed on an answer with {type(error).__name__}; please report it")
            return None

    def _write(self, lines: list[bytes]) -> None:
        """Calls that were dropped since the last write are counted in a line of their own, which `run` reports."""
        dropped = self.dropped
        text = b"".join(lines)
        if missing := dropped - self._dropped_and_noted:
            gap = {"dropped_records": missing, "before": iso_time(time.time()), "reason": self._drop_reason}
            text += json.dumps(gap).encode() + b"\n"
        if not text:
            return
        try:
            self._folder.append("requests", text)
        except OSError as error:
            if lines:
                self._drop(len(lines), error.strerror or type(error).__name__)
        else:
            self.written += len(lines)
            self._dropped_and_noted = dropped

    def _drop(self, count: int, reason: str) -> None:
        with self._lock:
            self.dropped += count
            self._drop_reason = reason
        if time.monotonic() - self._warned_at >= _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("Dropping records (%s): %d so far. Requests are still served.", reason, self.dropped)
