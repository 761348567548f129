"""Starts Ray and the application on loopback, says where, and stays until its input is closed."""

import json
import sys

import ray
from ray import serve

from runtime.server.ray_app import build


def keep_to_loopback():
    """A replica opens a port for other deployments on every interface, and Ray has no setting for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


if __name__ == "__main__":
    port, folder, arguments = sys.argv[1:]
    cluster = ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        object_store_memory=100 << 20,
        include_dashboard=False,
        _temp_dir=folder,
        runtime_env={"worker_process_setup_hook": keep_to_loopback},
        # At Ray's own low priority, other tests can starve the proxy past its time to start.
        _system_config={"metrics_report_interval_ms": 1000, "worker_niceness": 0},
    )
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(build(json.loads(arguments)))
    print(f"ready, with metrics on {cluster.address_info['metrics_export_port']}", flush=True)
    sys.stdin.read()
