"""Runs Stageline, its peers and the floors in turns, and rewrites their part of the manual."""

import argparse
import re
import tempfile
from pathlib import Path

from benchmarks.isolation import isolate
from benchmarks.peers import report, venvs
from benchmarks.peers.contest import hold
from benchmarks.rounds import use_two_cores
from benchmarks.workloads import SHAPES, chain, chain_config, resnet
from examples.resnet import pretrained

DOCS = Path(__file__).parents[2] / "docs"


def main() -> None:
    parts = [*SHAPES, "resnet"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", choices=parts, nargs="+", help="and leave the manual alone")
    options = parser.parse_args()
    use_two_cores()
    isolate(lambda: (venvs.install("mosec", "triton"), pretrained(18)))
    contests = []
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in SHAPES.items():
            if name in (options.only or parts):
                workload = chain(shape, Path(folder))
                contests.append(hold(workload, chain_config(workload), True, options.rounds, 1.5))
        if "resnet" in (options.only or parts):
            workload = resnet(18, Path(folder))
            shapes = {name: array.shape for name, array in workload.request.items()}
            config = {"model": workload.path, "devices": ["cpu", "cpu"], "shapes": shapes}
            contests.append(hold(workload, config, False, options.rounds, 4))
    print(text := report.markdown(contests, options.rounds))
    if not options.only:
        report.draw(contests, DOCS / "peers.png")
        page, part = DOCS / "performance.md", r"(?s)(?<=<!-- peers -->\n).*(?=\n<!-- /peers -->)"
        page.write_text(re.sub(part, lambda _: text, page.read_text()))


if __name__ == "__main__":
    main()
