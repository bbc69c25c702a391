"""The child of a `ProbeProcess`: python -m stageline.pipeline.probe PARENT LINK"""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from stageline.pipeline.probe.process import for_the_caller
from stageline.pipeline.worker.linux import die_with

parent, fd = map(int, sys.argv[1:])
die_with(parent)
os.set_inheritable(fd, False)
with suppress(EOFError, ConnectionError), Connection(fd) as link:
    while True:
        function, arguments, keywords = link.recv()
        try:
            answer = function(*arguments, **keywords)
        except Exception as error:
            answer = for_the_caller(error)
        link.send(answer)
