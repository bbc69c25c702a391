"""`pytest --in-process`, which skips every test that starts a process.

No list or mark says which those are: a test is skipped at the moment when it tries.
"""

import sys
import threading

import pytest

_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_REASON = "it starts a process"


class InProcessOnly:
    """A pytest plugin that stands in the way of each new process."""

    def __init__(self):
        self._testing = self._refused = False
        self._outcomes = []  # of refusals, since a shared fixture raises its own for each test
        sys.addaudithook(self._audit)

    def _audit(self, event, _):
        if event in _STARTS and self._testing:
            self._refused = True
            if threading.current_thread() is threading.main_thread():
                pytest.skip(_REASON)
            raise RuntimeError(_REASON)  # which, unlike a skip, a thread hands to its caller

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        """A refusal may have been caught, or have become another error."""
        self._testing, self._refused = True, False
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            if not self._refused and error not in self._outcomes:
                raise
            self._outcomes.append(error)
            self._refused = True
        finally:
            self._testing = False
        if self._refused:
            pytest.skip(_REASON)

    pytest_runtest_setup = pytest_runtest_call
