"""`sglang.launch_server`, whose workers fork. That spares each of them the imports."""

import multiprocessing
import os
import sys

import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
from sglang.launch_server import run_server
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from tests.stacks.sglang_cpu import blackwell, experts, habits

habits.install()
experts.install()
if os.environ.get("ENGINE_BLACKWELL"):
    blackwell.install()
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda *_, **__: None
load_plugins()
run_server(prepare_server_args(sys.argv[1:]))
