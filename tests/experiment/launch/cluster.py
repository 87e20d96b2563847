"""Ray nodes on loopback, for the tests."""

import contextlib
import ipaddress
import os
import secrets
import shutil
import signal
import tempfile
from unittest import mock

from canter.experiment.launch.ray_session import PRIVATE_RESOURCES, on_loopback


def processes_under(*pids):
    import psutil  # Ray's own copy

    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process := psutil.Process(pid), *process.children(recursive=True)]
    return found


def addresses_of(processes):
    """Where they listen, and whom they are connected to."""
    import psutil

    listening, connected = set(), set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                (connected if each.raddr else listening).add((each.raddr or each.laddr).ip.removeprefix("::ffff:"))
    return listening, connected


def assert_only_loopback(processes):
    listening, connected = addresses_of(processes)
    assert listening and all(ipaddress.ip_address(ip).is_loopback for ip in listening | connected)
    commands = []
    for process in processes:
        with contextlib.suppress(Exception):
            commands += process.cmdline()
    assert not any(word.endswith("dashboard.py") for word in commands)  # which would ask for cloud metadata


@contextlib.contextmanager
def own_token():
    """Ray would otherwise make one in the home folder."""
    with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=_TOKEN):
        yield


_TOKEN = secrets.token_hex(32)


class Cluster:
    """Each node has one CPU, and a temporary folder of its own."""

    def __init__(self, stack):
        from ray import cluster_utils

        self.root = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # short, for the paths of sockets
        stack.callback(shutil.rmtree, self.root, ignore_errors=True)
        stack.enter_context(mock.patch.dict(os.environ, RAY_TMPDIR=self.root))
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # each node sets its own
        self._cluster, self.nodes = cluster_utils.Cluster(), {}
        stack.callback(self._cluster.shutdown)
        health = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 500,
            "health_check_failure_threshold": 4,
        }
        self.add_node(
            "head", _system_config=health, include_dashboard=False, no_monitor=True, include_log_monitor=False
        )
        self.address = self._cluster.address

    def add_node(self, name, **options):
        os.mkdir(disk := os.path.join(self.root, name))
        variables = {"TMPDIR": disk, "TEST_NODE": name}
        with on_loopback():
            self.nodes[name] = self._cluster.add_node(
                num_cpus=1, resources=dict(PRIVATE_RESOURCES), env_vars=variables, **options
            )

    def processes(self, *names):
        infos = [info for name in names for infos in self.nodes[name].all_processes.values() for info in infos]
        return processes_under(*(info.process.pid for info in infos))

    def kill(self, name):
        """As if the machine had lost its power: nothing gets to say goodbye, and its disk goes with it."""
        processes = self.processes(name)
        for action in ("suspend", "kill"):
            for process in processes:
                with contextlib.suppress(Exception):
                    getattr(process, action)()
        shutil.rmtree(os.path.join(self.root, name))
