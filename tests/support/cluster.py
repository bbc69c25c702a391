"""A Ray cluster on this machine, started so that it contacts nothing outside."""

import os
import socket
import tempfile
from contextlib import contextmanager

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# By default, workers yield to every other test, and a dead node is missed for 15 s.
os.environ |= {"RAY_worker_niceness": "0", "RAY_health_check_period_ms": "300"}

import ray
from ray.cluster_utils import Cluster

# Given a count of TPUs and GPUs, Ray does not go looking for them at a cloud's metadata address.
_NODE = {"num_gpus": 0, "include_dashboard": False}


class LocalCluster(Cluster):
    """The cluster that this process has started, which can gain and lose nodes."""

    def __init__(self):
        super().__init__()
        self.head_node = ray._private.worker._global_node

    def grow(self, cpus, resources):
        custom = {"TPU": 0, **resources}
        return self.add_node(num_cpus=cpus, resources=custom, node_ip_address="127.0.0.1", **_NODE)

    def kill(self, node):
        self.worker_nodes.remove(node)
        node.kill_all_processes(check_alive=False, allow_graceful=False)


@contextmanager
def local_cluster(cpus):
    """Ray listens on every interface, so this refuses to run where there is any but loopback."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare --net`"
    assert ray.__version__ == "2.44.1", "later versions call out when a cluster starts"
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder  # whose path has to be short enough for a socket
        settings = {"num_cpus": cpus, "resources": {"TPU": 0}, "log_to_driver": False, **_NODE}
        with ray.init(address="local", _node_ip_address="127.0.0.1", **settings):
            cluster = LocalCluster()
            try:
                yield cluster
            finally:
                for node in list(cluster.worker_nodes):
                    cluster.kill(node)
