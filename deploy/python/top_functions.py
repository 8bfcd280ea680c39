#!/usr/bin/env python3
"""Profiles a cgroup for a few seconds through the gRPC API, and prints its hottest functions.

pip install grpcio grpcio-tools
PYTHONPATH=proto deploy/python/top_functions.py unix:///run/cgperf/cgperf.sock /system.slice
"""

import argparse
import sys
from pathlib import Path

import grpc


def connect(address: str, identity: list[Path] | None) -> grpc.Channel:
    if identity is None:
        # By default the authority would be the socket's path, which HTTP/2 does not allow.
        return grpc.insecure_channel(address, [("grpc.default_authority", "localhost")])
    authority, certificate, key = (path.read_bytes() for path in identity)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(authority, key, certificate))


def profile(channel: grpc.Channel, target: str, seconds: float) -> None:
    messages, services = grpc.protos_and_services("cgperf/v1/service.proto")
    daemon = services.ProfilerServiceStub(channel)
    spec = {"cgroup": target, "duration_ns": int(seconds * 1e9)}
    name = daemon.StartSession(messages.StartSessionRequest(spec=spec)).session.name
    try:
        daemon.WaitSession(messages.WaitSessionRequest(name=name, stop_on_hangup=True))
        parts = list(daemon.Query(messages.QueryRequest(name=name, by=["function"])))
    finally:
        daemon.DeleteSession(messages.DeleteSessionRequest(name=name))
    for row in [row for part in parts for row in part.table.rows][:10]:
        # A name is the profiled program's own, and could drive a terminal.
        print(f"{row.own.samples:8} {row.cells[0].text!r}")
    accounting = parts[-1].session.accounting
    print(f"{accounting.samples} samples, {accounting.lost + accounting.source_lost} lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="unix:///PATH or HOST:PORT")
    parser.add_argument("target", help="a cgroup's path, or labels")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--tls", nargs=3, type=Path, metavar=("CA", "CERT", "KEY"))
    arguments = parser.parse_args()
    try:
        profile(connect(arguments.address, arguments.tls), arguments.target, arguments.seconds)
    except grpc.RpcError as error:
        sys.exit(error.details())


if __name__ == "__main__":
    main()
