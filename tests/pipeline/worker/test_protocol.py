from stageline.pipeline.worker.protocol import Report, read_reports


def test_reports_are_read_whole_wherever_the_bytes_break():
    reports = [Report(1, "replay", 1, 2, 3), Report(2, "failed", error="é", detail="line\n")]
    data = b"".join(each.encode() for each in reports)
    for cut in range(len(data)):
        first, rest = read_reports(data[:cut])
        assert read_reports(rest + data[cut:]) == (reports[len(first) :], b"")
