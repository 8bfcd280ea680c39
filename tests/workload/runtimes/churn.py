"""Makes, runs and frees functions, and forks: churn.py GENERATIONS.

The thread is named gN while outer_N and inner_N run, which tells a right name from a wrong one.
"""

import gc
import os
import sys

SOURCE = """
def inner_N(steps):
    return sum([len(str([step])) for step in range(steps)])

def outer_N(steps):
    return inner_N(steps)
"""


def run(generation: int) -> None:
    with open("/proc/thread-self/comm", "w") as name:
        name.write(f"g{generation}")
    space: dict = {}
    exec(compile(SOURCE.replace("_N", f"_{generation}"), f"made_{generation}.py", "exec"), space)  # noqa: S102
    # Most are freed before they can be read.
    space[f"outer_{generation}"](200_000 if generation % 7 == 0 else 10_000)
    space.clear()
    gc.collect()


for generation in range(int(sys.argv[1])):
    if generation % 10 != 9:
        run(generation)
    elif os.fork() == 0:
        run(generation)
        os._exit(0)
    else:
        os.wait()
