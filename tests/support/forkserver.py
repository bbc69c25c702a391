"""A process that has imported some modules, and forks a copy of itself for each request.

python -P forkserver.py MODULE... < socket

It runs nothing of what it imported, so it has no thread, channel or device that a fork would break.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import socket
import sys
import time

MAX_DESCRIPTORS = 253  # in one message


def serve(link):
    """This returns only in a copy, whose parent exits at once so that the caller adopts it."""
    while True:
        message, fds, _, _ = socket.recv_fds(link, 1 << 20, MAX_DESCRIPTORS)
        if not message:
            os._exit(0)
        request, (read, write) = json.loads(message), os.pipe()
        if not (between := os.fork()):
            between = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == between:
                time.sleep(0.001)
            return request, fds, write
        os.close(write)
        os.waitpid(between, 0)
        link.send(os.read(read, 32))
        for fd in read, *fds:
            os.close(fd)


def become(request, received, started):
    """Take on what a new process would have inherited."""
    if request["session"]:
        os.setsid()
    os.write(started, str(os.getpid()).encode())
    targets = request["fds"]
    spare = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(targets) + 1) for fd in received]
    for fd, target in zip(spare, targets, strict=True):
        os.dup2(fd, target)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - set(targets):  # noqa: PTH208
        os.closerange(fd, fd + 1)
    os.chdir(request["cwd"])
    os.sched_setaffinity(0, request["cores"])
    os.environ |= request["environment"]
    sys.argv = request["argv"]


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # or each copy's collector would write to every page
    gc.enable()
    link = socket.socket(fileno=0)
    given = serve(link)
    link.detach()
    become(*given)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
