"""Prints how far cgperf's top 20 functions agree with a peer's. tests/agreement runs it."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

TOOLS, BINARIES = Path(sys.argv[1]), Path(sys.argv[2])
WORKLOADS = Path(__file__).resolve().parent.parent / "workload/runtimes"
TOP = 20


def perfctl(*words):
    return subprocess.check_output([BINARIES / "perfctl", "--addr", "unix:socket", *words], text=True, stderr=subprocess.DEVNULL)


@contextmanager
def session(rate):
    """Gives the start of a command line that runs in the profiled cgroup."""
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    cgroup = Path(next(mount[1] for mount in mounts if mount[2] == "cgroup2")) / f"cgperf-test-{os.getpid()}"
    cgroup.mkdir()
    try:
        perfctl("start", f"/{cgroup.name}", "--name", "s", "-e", "cpu-clock", "-F", str(rate))
        yield ["sh", "-c", 'echo 0 > "$0"; exec "$@"', cgroup / "cgroup.procs"]
    finally:
        perfctl("stop", "s")
        cgroup.rmdir()


def ours(kind, key, counts_callees):
    """By the innermost frame of the application. Without `counts_callees` that must be the leaf."""
    found, truncated, marked = Counter(), 0, 0
    for row in json.loads(perfctl("report", "s", "--by", "stack", "--json"))["rows"]:
        frames = [frame for frame in row["stack"] if frame["kind"] == kind]
        if frames and (counts_callees or frames[0] is row["stack"][0]):
            found[key(frames[0])] += row["samples"]
            truncated += row["samples"] * (row["stack"][-1]["function"] == "[truncated]")
            marked += row["samples"] * any(frame["function"] == "[unknown]" for frame in frames)
    perfctl("rm", "s")
    print(f"  {100 * truncated / found.total():.2f}% of stacks are truncated, and {100 * marked / found.total():.2f}% have an [unknown]")
    return found


def compare(found, peer, theirs):
    tops = [dict(counts.most_common(TOP)) for counts in (found, theirs)]
    shares = {name: (100 * found[name] / found.total(), 100 * theirs[name] / theirs.total()) for name in tops[0] | tops[1]}
    worst = max(abs(own - other) for own, other in shares.values())
    common = len(tops[0].keys() & tops[1].keys())
    print(f"  {common} of {TOP} in common with {peer}, and no share is off by over {worst:.1f} points")
    print(f"  of {found.total()} and {theirs.total()} samples:")
    for name, (own, other) in shares.items():
        print(f"  {own:5.1f} {other:5.1f} {name}")


def python():
    print("Flask under gunicorn")
    listener = socket.create_server(("127.0.0.1", 0))
    server = [TOOLS / "venv/bin/gunicorn", "--log-level", "error", "--bind", f"fd://{listener.fileno()}", "--chdir", WORKLOADS, "shop:app"]
    with session(499) as inside:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "HOME": os.getcwd()}
        gunicorn = subprocess.Popen([*inside, *server], pass_fds=[listener.fileno()], env=environment)
        time.sleep(2)
        worker = Path(f"/proc/{gunicorn.pid}/task/{gunicorn.pid}/children").read_text().split()[0]
        options = ["--pid", worker, "--duration", "40", "--rate", "200", "--format", "raw", "--output", "spy"]
        spy = subprocess.Popen([TOOLS / "venv/bin/py-spy", "record", *options], stdout=subprocess.DEVNULL)
        while spy.poll() is None:
            for path in ("/items/200", "/items/200?json"):
                connection = http.client.HTTPConnection(*listener.getsockname())
                connection.request("GET", path)
                assert connection.getresponse().read()
        gunicorn.terminate()
        gunicorn.wait()
    theirs = Counter()
    for line in Path("spy").read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        if stack:
            function, place = stack.split(";")[-1].rsplit(" (", 1)
            theirs[f"{function} {Path(place.rsplit(':', 1)[0]).name}"] += int(count)
    found = ours("python", lambda frame: f"{frame['function']} {Path(frame.get('file', '')).name}", True)
    compare(found, "py-spy", theirs)


def java():
    print("javac")
    with zipfile.ZipFile(TOOLS / "jdk/lib/jvm/lib/src.zip") as sources:
        names = [name for name in sources.namelist() if name.startswith("java.desktop/") and "module-info" not in name]
        sources.extractall("src", names)
    Path("files").write_text("\n".join(f"src/{name}" for name in names if name.endswith(".java")))
    recording = "-J-XX:StartFlightRecording=filename=javac.jfr,settings=none,+jdk.ExecutionSample#enabled=true,+jdk.ExecutionSample#period=2ms"
    with session(499) as inside:
        options = [recording, "-nowarn", "--patch-module", "java.desktop=src/java.desktop", "-d", "classes", "@files"]
        subprocess.run([*inside, TOOLS / "jdk/bin/javac", *options], check=True, capture_output=True)
    events = subprocess.check_output([TOOLS / "jdk/bin/jfr", "print", "--stack-depth", "1", "javac.jfr"], text=True)
    leaves = (part.split("(")[0].strip() for part in events.split("stackTrace = [")[1:])
    compare(ours("java", lambda frame: frame["function"], False), "JFR", Counter(leaves))


def javascript():
    print("tsc")
    compiler = TOOLS / "node_modules/typescript/lib"
    options = ["--noEmit", "--allowJs", "--checkJs", "--target", "es2022", compiler / "_tsc.js"]
    with session(499) as inside:
        node = ["node", "--cpu-prof", "--cpu-prof-interval", "2000", "--cpu-prof-name", "tsc.json"]
        subprocess.run([*inside, *node, compiler / "tsc.js", *options], check=False, capture_output=True)
    theirs = Counter()
    for node in json.loads(Path("tsc.json").read_text())["nodes"]:
        frame = node["callFrame"]
        if frame["url"]:
            theirs[frame["functionName"] or f"(anonymous {Path(frame['url']).name}:{frame['lineNumber'] + 1})"] += node["hitCount"]
    found = ours("javascript", lambda frame: frame["function"], False)
    # V8 has stopped its profiler there, and writes the profile.
    del found["exit"], theirs["exit"]
    compare(found, "--cpu-prof", theirs)


with tempfile.TemporaryDirectory() as directory:
    os.chdir(directory)
    Path("config.yaml").write_text("limits: {session_memory: 256 MiB}")
    options = ["--config", "config.yaml", "--socket", f"{directory}/socket", "--state-dir", f"{directory}/state", "--http", "off"]
    daemon = subprocess.Popen([BINARIES / "cgperfd", *options], stderr=subprocess.DEVNULL)
    try:
        while not Path("socket").exists() and daemon.poll() is None:
            time.sleep(0.1)
        for part in (python, java, javascript):
            if part.__name__ in (sys.argv[3:] or [part.__name__]):
                part()
    finally:
        daemon.terminate()
        daemon.wait()
