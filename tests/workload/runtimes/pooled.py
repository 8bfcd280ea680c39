"""An idle pool, and three threads that wait for a peer."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

IDLE, STUCK = 8, 3


def fetch_price() -> None:
    near, _far = socket.socketpair()
    near.recv(1)


def main() -> None:
    pool, all_there = ThreadPoolExecutor(IDLE), threading.Barrier(IDLE)
    list(pool.map(lambda _: all_there.wait(), range(IDLE)))
    for _ in range(STUCK):
        threading.Thread(target=fetch_price, daemon=True).start()
    print("paused", flush=True)
    sys.stdin.readline()


main()
