"""Run `odet` commands in processes of their own, without importing torch again for each.

They are forked from a server process that has run `fork_server.py` and nothing else. Each
generation of MMDetection has its own server, so this is how tests reach MMDetection 3.
"""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import runpy
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from helpers import Outcome

from odet.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_SERVERS = {generation: multiprocessing.forkserver.ForkServer() for generation in (2, 3)}
multiprocessing.util.get_temp_dir()  # The server's socket must not lie in one test's TMPDIR.


class Command:
    def __init__(self, process, output):
        self.process, self._output = process, output

    def output(self):
        return self._output.read_text()

    def wait(self):
        self.process.join(600)
        return Outcome(self.process.exitcode, self.output())


@contextmanager
def started(*arguments, folder=".", generation=2, **variables):
    """Yields the running command, and kills it if it outlives the block."""
    with tempfile.NamedTemporaryFile() as output:
        settings = ([*map(str, arguments)], Path(folder).absolute(), os.environ | variables)
        process = _CONTEXT.Process(target=_run, args=(*settings, output.name))
        with _server_of(generation):
            process.start()
        try:
            yield Command(process, Path(output.name))
        finally:
            process.kill()
            process.join()


def run(*arguments, **variables):
    with started(*arguments, **variables) as command:
        return command.wait()


def run_ranks(count, *arguments, **variables):
    """Run the ranks of one node, as torchrun would, and return the outcome of each."""
    return run_job([dict(LOCAL_RANK=str(rank)) for rank in range(count)], *arguments, **variables)


def run_job(members, *arguments, **variables):
    """Run one process for each member, which is a dictionary of more arguments for `started`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    variables.update(WORLD_SIZE=str(len(members)), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    with ExitStack() as stack:
        commands = [
            stack.enter_context(started(*arguments, RANK=str(rank), **own, **variables))
            for rank, own in enumerate(members)
        ]
        return [command.wait() for command in commands]


@contextmanager
def _server_of(generation):
    """Python 3.11 does not hand `sys.path` to the server, and would skip its module in silence."""
    folders = filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH")))
    variables = dict(PYTHONPATH=os.pathsep.join(folders), SERVER_GENERATION=str(generation))
    server = _SERVERS[generation]
    server.set_forkserver_preload(["fork_server"])
    with mock.patch.dict(os.environ, variables):
        server.ensure_running()
    connect = server.connect_to_new_process
    with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
        yield


def _run(arguments, folder, environment, output):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It is read from TMPDIR again.
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    # The search path is that of the test, whose generation may be another.
    sys.path[:0] = (str(Path(sys.modules[name].__file__).parents[1]) for name in ("mmdet", "mmcv"))
    if arguments[0] == "python":  # A program that uses odet, in place of a command.
        sys.argv, sys.path[:0] = arguments[1:], [str(folder)]
        runpy.run_path(arguments[1], run_name="__main__")
    else:
        sys.exit(main(arguments))
