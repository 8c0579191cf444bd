"""A Ray cluster on this machine that talks to no other."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster


@contextmanager
def cluster(nodes: int, cpus: int) -> Iterator[Cluster]:
    """Starts `nodes` nodes that claim `cpus` CPUs each, and connects to them."""
    with ExitStack() as stack:
        settings = {
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")),
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too. Otherwise Ray takes the address that routes to a public DNS server.
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
            # A busy machine is slow, not dead.
            "RAY_health_check_failure_threshold": "100",
            "RAY_worker_register_timeout_seconds": "600",
        }
        stack.enter_context(patch.dict(os.environ, settings))
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # With the dashboard and usage reporting off, this server still starts, asks the clouds'
        # metadata services where it runs, and reports that reporting is off. No option stops it.
        stack.enter_context(patch.object(node.Node, "start_api_server"))
        started = Cluster()
        stack.callback(started.shutdown)
        for _ in range(nodes):
            add_node(started, cpus)
        stack.callback(ray.shutdown)
        ray.init(address=started.address)
        yield started


def add_node(started: Cluster, cpus: int, tries: int = 3) -> None:
    """Tries again, since Ray gives a node a fixed time to start, which a busy machine can miss."""
    start = node.Node.start_ray_processes
    try:
        with patch.object(node.Node, start.__name__, autospec=True, side_effect=start) as spy:
            started.add_node(
                num_cpus=cpus, node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True
            )
    except Exception as error:
        # Ray neither ends what the failed node did start, nor hands the node over.
        for call in spy.call_args_list:
            call.args[0].kill_all_processes(check_alive=False, wait=True)
        if tries == 1 or "timed out during startup" not in str(error):
            raise
        add_node(started, cpus, tries - 1)
