"""Runs a function on real processes. They fork from one server, which imports torch only once."""

import functools
import inspect
import multiprocessing
import os
import socket
import sys
import traceback
import warnings
from multiprocessing.connection import wait

import torch

import pydist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])
_KEY = "PYDIST_API_KEY"
"""Ranks have it as the test has it now, and not as it was when their server started."""
DIED = "died"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def shared_memory_files():
    """Those in /dev/shm, but for what the engines of tests that run side by side put there."""
    return {name for name in os.listdir("/dev/shm") if not name.startswith(("psm_", "sem.", "sgl"))}


def _main(pipe, function, env, group, arguments):
    os.environ.pop(_KEY, None)
    os.environ.update(env)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="pydist|tests")
    try:
        if group is not None:
            pydist.init_process_group(**{"timeout": 60, **group})
        pipe.send((True, function(int(env["RANK"]), *arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    # A rank that left early would look like a fault to the others.
    pipe.recv()
    os._exit(0)


def start(function, *arguments):
    """A process that runs `function(pipe, *arguments)`, and the other end of that pipe."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    return process, ours


def run(size, function, *arguments, per_node=None, group={}, may_die=False, seconds=120):  # noqa: B006
    """The results of `function(rank, *arguments)` by rank. `group=None` starts no group."""
    port, per_node, processes, pipes = free_port(), per_node or size, [], []
    try:
        for rank in range(size):
            setting = pydist.DistSetting(
                rank=rank,
                world_size=size,
                local_rank=rank % per_node,
                local_world_size=per_node,
                node_rank=rank // per_node,
                num_nodes=size // per_node,
                master_port=port,
            )
            env = setting.to_env()
            if _KEY in os.environ:
                env[_KEY] = os.environ[_KEY]
            process, pipe = start(_main, function, env, group, arguments)
            processes.append(process)
            pipes.append(pipe)
        results = {}
        while len(results) < size:
            ready = wait([pipe for pipe in pipes if pipe not in results], seconds)
            assert ready, "some ranks hang"
            for pipe in ready:
                try:
                    passed, results[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    passed, results[pipe] = may_die, DIED
                assert passed, f"rank {pipes.index(pipe)}: {results[pipe]}"
        return [results[pipe] for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def _call_body(rank, module, name, arguments):
    __import__(module)
    getattr(sys.modules[module], name).body(rank, **arguments)


def on_ranks(size, **options):
    """Run a test's body on `size` processes. Its first argument is the rank, the rest fixtures."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run(size, _call_body, body.__module__, body.__name__, arguments, **options)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        test.body = body
        return test

    return decorate
