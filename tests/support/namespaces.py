"""Network namespaces, which stand for machines that can reach only each other."""

import subprocess
from contextlib import contextmanager

from tests.support.programs import require


def require_namespaces():
    for program, package in (("unshare", "util-linux"), ("nsenter", "util-linux"), ("ip", "iproute2")):
        require(program, f"on Linux, `apt-get install {package}`")


@contextmanager
def namespace(*command, user=True):
    """Gives the command that runs a program inside it. Without `user`, the caller is in its user namespace already."""
    with subprocess.Popen(
        [*command, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline(), "this test needs unprivileged user namespaces"
        yield ["nsenter", *["--preserve-credentials", "--user"] * user, "--net", "--target", str(holder.pid)]


def connect(first, second, *addresses):
    """With a device named `wire` on each."""
    subprocess.run(
        [*first, "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second[-1]], check=True
    )
    for machine, address in zip((first, second), addresses, strict=True):
        script = f"ip link set lo up && ip address add {address}/24 dev wire && ip link set wire up"
        subprocess.run([*machine, "sh", "-c", script], check=True)
