"""`stageline devices`."""

from concurrent.futures import ThreadPoolExecutor

from stageline.cli.terminal import out, print_json, table, working
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.plan import Device
from stageline.pipeline.planner.devices import find_devices


def main(as_json: bool) -> None:
    with working("asking the drivers"), ThreadPoolExecutor(len(BACKENDS)) as pool:
        found = dict(zip(BACKENDS, pool.map(find_devices, BACKENDS), strict=True))
    present = [
        {"device": str(Device(kind, index)), "name": info.name, "replay": info.replay}
        for kind in found
        for index, info in enumerate(found[kind].devices)
    ]
    missing = [
        {"device": kind, "reason": each.reason} for kind, each in found.items() if each.reason
    ]
    if as_json:
        print_json({"devices": present, "missing": missing})
        return
    for rows, headings in (present, ("Device", "Name", "Replay")), (missing, ("Missing", "Why")):
        if rows:
            listing = table(*headings)
            for row in rows:
                listing.add_row(*row.values())
            out.print(listing)
