"""The signals that ask a server to stop."""

import os
import signal
import threading

from stageline.common.waiting import Bell


class Signals:
    """A count of SIGTERM, SIGHUP and Ctrl-C. The first drains, and the second stops at once."""

    def __init__(self) -> None:
        self.count = 0
        self.arrived = Bell()
        self.loading = True
        heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told)
        threading.Thread(target=self._listen, args=[heard], daemon=True).start()
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._handle)

    def _listen(self, heard: int) -> None:
        """Only the main thread runs handlers, and it sleeps through a signal that another takes."""
        while os.read(heard, 1):
            self.arrived.ring()

    def _handle(self, *_: object) -> None:
        self.count += 1
        self.arrived.ring()
        if self.loading and self.count == 1:  # there is nothing to drain, and no wait to wake
            raise KeyboardInterrupt
