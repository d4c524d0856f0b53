"""Real Ray nodes. Ray looks for a public DNS address as it starts, so it only runs on `Host`s."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers import MIB


@contextlib.contextmanager
def settings():
    """The environment of one cluster."""
    with tempfile.TemporaryDirectory() as home:  # pytest's path is too long for Ray's sockets
        # Without this file Ray asks the clouds' metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: tests\n")
        Path(home, ".ray").mkdir(0o700)
        Path(home, ".ray/auth_token").touch(0o600)
        Path(home, ".ray/auth_token").write_text(os.urandom(32).hex())
        yield {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
        }


def start(host, name, environment, store_bytes=80 * MIB):
    """The first is the head. Each has a resource of its name."""
    assert "default" not in host.ip("route")
    head = environment.get("RAY_ADDRESS")
    role = [f"--address={head}"] if head else ["--head", "--include-dashboard=false"]
    command = sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"
    sizes = "--num-cpus=2", "--num-gpus=0", f"--object-store-memory={store_bytes}"
    place = f"--node-ip-address={host.address}", f'--resources={{"{name}": 1}}'
    started = host.start(
        *command, *sizes, *place, *role, env=environment, stdout=subprocess.DEVNULL
    )
    assert started.wait(60) == 0
    environment.setdefault("RAY_ADDRESS", f"{host.address}:6379")
