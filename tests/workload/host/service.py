"""A service with a pool of threads, each of which handles a request now and then."""

import json
import random
import re
import sys
import textwrap
import threading
import time


def handle_request() -> int:
    prices = {str(random.getrandbits(32)): item / 3 for item in range(300)}
    page = textwrap.fill(json.dumps(prices, indent=1))
    return len(sorted(re.findall(r"\d+", page)))


def work() -> None:
    while handle_request():
        time.sleep(random.uniform(0, 8))


for _ in range(8):
    threading.Thread(target=work, daemon=True).start()
sys.stdin.read(1)
