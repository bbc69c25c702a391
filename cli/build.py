"""`stageline build`."""

from pathlib import Path

from stageline.cli.outfile import check_outputs
from stageline.cli.terminal import out, print_json, working
from stageline.common.errors import ConfigError
from stageline.pipeline.bundle.manifest import weights_beside
from stageline.pipeline.config.configure import BUNDLE_SUFFIX, configure
from stageline.pipeline.config.sources import config_files
from stageline.pipeline.planner.cutting import show_bytes
from stageline.pipeline.tools.build import build


def main(path: Path, output: Path, with_weights: bool, as_json: bool) -> None:
    if output.suffix != BUNDLE_SUFFIX:
        raise ConfigError(f"cannot write {output}; give -o a {BUNDLE_SUFFIX} file")
    config = configure(path)
    weights = None if with_weights else weights_beside(output)
    check_outputs([("-o", output), ("--no-weights", weights)], config_files(config))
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
