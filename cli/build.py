"""`stageline build`."""

import os
from pathlib import Path

from stageline.cli.terminal import out, print_json, working
from stageline.pipeline.build import build
from stageline.pipeline.configure import BUNDLE_SUFFIX, configure
from stageline.pipeline.planning.cutting import show_bytes
from stageline.proto.errors import ConfigError


def main(path: Path, output: Path, with_weights: bool, as_json: bool) -> None:
    if output.suffix != BUNDLE_SUFFIX or output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ConfigError(
            f"cannot write {output}; give -o a {BUNDLE_SUFFIX} file in a folder that exists"
        )
    config = configure(path)
    with working("building"):
        files, compiled = build(config, output, with_weights)
    if as_json:
        print_json({"written": list(map(str, files)), "compiled": compiled})
        return
    for stage, devices in compiled.items():
        if devices:
            out.print(f"Compiled stage {stage!r} for {', '.join(devices)}")
    for file in files:
        out.print(f"Wrote {file}, {show_bytes(file.stat().st_size)}", soft_wrap=True)
