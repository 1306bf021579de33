"""Runs a two-rank script beside a server on this host's CPU. The script is given its URL.

python -m tests.engines.beside [--twice] MODEL "FLAGS OF THE SERVER" ARGUMENTS OF TORCHRUN...

The server is vLLM, unless the flags begin with the word sglang. It and the script share a random
PYDIST_API_KEY. With --twice, the script is run again when it has ended, beside the same server.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from pydist.checkpoint.storage.lookup import locate
from tests.engines.servers import Server
from tests.ranks import free_port


def run_script(arguments, url):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with subprocess.Popen([*launcher, *arguments, url]) as script:
        try:
            return script.wait()
        finally:
            script.terminate()


def main(model, flags, *arguments, is_twice=False):
    model = locate(model)
    if not (model / "tokenizer.json").exists():
        flags += " --skip-tokenizer-init"
    stack = "sglang" if flags.startswith("sglang") else None
    flags = flags.removeprefix("sglang") if stack else f"--max-model-len=256 {flags}"
    key = {"PYDIST_API_KEY": secrets.token_urlsafe()}
    os.environ.update(key, ENGINE_PLAIN_KERNELS="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "engine")).mkdir()
        print("Starting the server, which takes a minute or two.", flush=True)
        server = Server(folder, model, *flags.split(), stack=stack, env=key, has_controls=False)
        server.start()
        try:
            status = run_script(arguments, server.wait().url)
            if is_twice and status == 0:
                print("The trainer has stopped. Starting another.", flush=True)
                status = run_script(arguments, server.url)
            return status
        finally:
            server.end()


if __name__ == "__main__":
    # The server has a session of its own, so it ends only if this process lives to end it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_twice = sys.argv[1] == "--twice"
    try:
        sys.exit(main(*sys.argv[1 + is_twice :], is_twice=is_twice))
    except KeyboardInterrupt:
        sys.exit(130)
