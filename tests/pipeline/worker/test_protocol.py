import threading

from stageline.pipeline.worker.handle import WorkerHandle, one_way
from stageline.pipeline.worker.protocol import Report, read_reports


class Scripted(WorkerHandle):
    def __init__(self):
        (tickets, self.inbox), (reports, self.outbox) = one_way(), one_way()
        super().__init__(tickets, reports)
        self.killed = threading.Event()
        self._watcher.start()

    def _live(self):
        self.killed.wait()
        self.inbox.close(), self.outbox.close()
        return Report(0, "dead", error="gone")

    def _abort(self):
        self.killed.set()


def test_reports_are_read_whole_wherever_the_bytes_break():
    reports = [Report(1, "replay", 1, 2, 3), Report(2, "failed", error="é", detail="line\n")]
    data = b"".join(each.encode() for each in reports)
    for cut in range(len(data)):
        first, rest = read_reports(data[:cut])
        assert read_reports(rest + data[cut:]) == (reports[len(first) :], b"")


def test_a_report_for_any_ticket_but_the_oldest_is_not_believed():
    for serials in [0, 1, 1, 2], [0, 1, 3], [0, 1, 2, 3]:
        worker = Scripted()
        worker.send([5, 6])
        worker.outbox.sendall(b"".join(Report(each, "eager").encode() for each in serials))
        assert [each.serial for each in worker.receive()] == [0, 1, 2][: 2 + (serials[2] == 2)]
        assert "out of turn" in worker.finish().error and not worker.receive()
        worker.close()
