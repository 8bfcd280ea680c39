"""Three quarters of the work are in heavy, and one in light: split.py compute|faults ROUNDS."""

import mmap
import sys
import threading
import time
import traceback

STEPS = 20_000
PAGES = 100


def heavy(memory: "mmap.mmap | None") -> int:
    total = 0
    for step in range(3 * (STEPS if memory is None else PAGES)):
        total += step % 7 * 3
        if memory is not None:
            memory[step * mmap.PAGESIZE] = 1
    return total


def light(memory: "mmap.mmap | None") -> int:
    total = 0
    for step in range(STEPS if memory is None else PAGES):
        total += step % 7 * 3
        if memory is not None:
            memory[step * mmap.PAGESIZE] = 1
    return total


def work(has_faults: bool, rounds: int) -> None:
    for _ in range(rounds):
        for function in (heavy, light):
            memory = mmap.mmap(-1, 3 * PAGES * mmap.PAGESIZE) if has_faults else None
            # Through C and back, as frameworks do.
            list(map(function, [memory]))


def main_sleeps_in_join() -> bool:
    main_thread = threading.main_thread()
    frames = traceback.walk_stack(sys._current_frames()[main_thread.ident or 0])
    is_joining = any(frame.f_code.co_name == "join" for frame, _ in frames)
    with open(f"/proc/self/task/{main_thread.native_id}/stat") as stat:
        return is_joining and ") S " in stat.read()


def second_thread(has_faults: bool, rounds: int) -> None:
    work(has_faults, rounds)
    # Short work can end before the join begins, which would then never wait.
    while not main_sleeps_in_join():
        time.sleep(0.001)


def pause() -> None:
    print("paused", flush=True)
    sys.stdin.readline()


def main() -> None:
    pause()
    has_faults, rounds = sys.argv[1] == "faults", int(sys.argv[2])
    thread = threading.Thread(target=second_thread, args=(has_faults, rounds // 2))
    work(has_faults, rounds // 2)
    thread.start()
    thread.join()
    pause()


main()
