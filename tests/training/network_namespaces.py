"""Two simulated hosts: anonymous network namespaces, joined only by a veth pair."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

INTERFACE = "veth0"


class Host(NamedTuple):
    namespace_path: str
    address: str

    def run_ip(self, arguments):
        command = ["nsenter", f"--net={self.namespace_path}", "ip", *arguments.split()]
        subprocess.run(command, check=True)


@contextmanager
def create_host(address):
    """The namespace and its interfaces are deleted when its process reads the end of its input."""
    command = ["unshare", "--net", "sh", "-c", "echo created && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if process.stdout.readline() != b"created\n":
            pytest.skip("no permission to create a network namespace")
        yield Host(f"/proc/{process.pid}/ns/net", address)


@contextmanager
def create_connected_hosts():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("network namespaces require util-linux and iproute2")
    with ExitStack() as stack:
        hosts = [stack.enter_context(create_host(f"192.0.2.{number}")) for number in (1, 2)]
        peer = f"peer name {INTERFACE} netns {hosts[1].namespace_path}"
        hosts[0].run_ip(f"link add {INTERFACE} type veth {peer}")
        for host in hosts:
            host.run_ip(f"address add {host.address}/30 dev {INTERFACE}")
            host.run_ip(f"link set {INTERFACE} up")
            host.run_ip("link set lo up")
        yield hosts
