"""`stageline reload`."""

from stageline.cli.target import SCHEME, Endpoint, connect
from stageline.cli.terminal import out, working
from stageline.common.errors import ConfigError


def main(server: Endpoint, name: str | None) -> None:
    if not server.where.startswith(SCHEME):
        raise ConfigError(f"a server reloads its own files; give it as {SCHEME}ADDRESS")
    with connect(server, name) as client:
        with working("reloading"):
            client.reload()
        out.print(f"reloaded {client.describe()['name']}")
