"""Separate hosts on one Linux machine: network namespaces with their own names, on a switch that leads nowhere else."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


def can_be_made():
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare"))):
        return False
    return subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode == 0


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass
class Host:
    name: str
    address: str
    namespace: str
    switch: str

    def command(self, *arguments):
        """A command line that runs those arguments there."""
        named = ["unshare", "--uts", "sh", "-c", f'hostname {self.name} && exec "$@"', "sh"]
        return ["ip", "netns", "exec", self.namespace, *named, *map(str, arguments)]

    def set_link(self, state):
        """`down` cuts it at the switch, so that packets are lost without a word. `up` mends it."""
        _ip("-n", self.switch, "link", "set", self.name, *(["master", "switch"] if state == "up" else ["nomaster"]))

    def listening(self):
        """The addresses of its open TCP ports."""
        lines = _ip("netns", "exec", self.namespace, "ss", "--listening", "--tcp", "--numeric", "--no-header")
        return {line.split()[3].rpartition(":")[0] for line in lines.splitlines()}

    def bytes_sent(self):
        return int(_ip("netns", "exec", self.namespace, "cat", "/sys/class/net/eth0/statistics/tx_bytes"))

    def processes(self):
        return [int(each) for each in _ip("netns", "pids", self.namespace).split()]


@contextmanager
def hosts(count):
    prefix = f"sae-{secrets.token_hex(3)}"
    with ExitStack() as stack:

        def namespace(name):
            _ip("netns", "add", f"{prefix}-{name}")
            stack.callback(_ip, "netns", "delete", f"{prefix}-{name}")
            return f"{prefix}-{name}"

        switch = namespace("switch")
        _ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        made = [Host(f"host{n}", f"10.77.0.{n + 1}", namespace(n), switch) for n in range(count)]
        for host in made:
            _ip("-n", switch, "link", "add", host.name, "up", "type", "veth", "peer", "eth0", "netns", host.namespace)
            host.set_link("up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                _ip("-n", host.namespace, "link", "set", interface, "up")
        yield made
