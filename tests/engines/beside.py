"""Runs a two-rank script beside a server on this host's CPU. The script is given its URL.

python -m tests.engines.beside MODEL "FLAGS OF THE SERVER" ARGUMENTS OF TORCHRUN...

The server is vLLM, unless the flags begin with the word sglang.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pydist.shell.checkpoints.hub import locate
from tests.engines.servers import Server
from tests.ranks import free_port


def main(model, flags, *arguments):
    model = locate(model)
    if not (model / "tokenizer.json").exists():
        flags += " --skip-tokenizer-init"
    stack = "sglang" if flags.startswith("sglang") else None
    flags = flags.removeprefix("sglang") if stack else f"--max-model-len=256 {flags}"
    os.environ.update(ENGINE_PLAIN_KERNELS="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "engine")).mkdir()
        print("Starting the server, which takes a minute or two.", flush=True)
        server = Server(folder, model, *flags.split(), stack=stack).start()
        try:
            server.wait()
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
            return subprocess.call(
                [*launcher, f"--master-port={free_port()}", *arguments, server.url]
            )
        finally:
            server.end()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
