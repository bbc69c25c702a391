"""A worker's end of the socket to its parent, for its reports and for its stage's log."""

import json
import logging
import os
import socket
import threading

from stageline.pipeline.worker.protocol import LogLine, Report

_MAX_RECORD = 16 << 10  # characters


class Reporter(logging.Handler):
    """The sender of reports. As a handler, it also sends the records of any thread."""

    def __init__(self, link: socket.socket, birth: int) -> None:
        super().__init__()
        self._link, self._birth, self._process = link, birth, os.getpid()
        self._sending = threading.RLock()

    def send(self, report: Report) -> None:
        with self._sending:
            self._link.sendall(report.encode())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() == self._process:
                line = LogLine(record.levelno, self.format(record)[:_MAX_RECORD])
                self.send(Report(self._birth, "log", detail=json.dumps(line, ensure_ascii=False)))
            elif logging.lastResort:  # a forked child would write into the middle of a report
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)
