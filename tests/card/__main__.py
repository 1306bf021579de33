import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests import card

with ThreadPoolExecutor() as pool:
    library, _ = pool.map(lambda build: build(), (card.library, card.kernels))
with tempfile.TemporaryDirectory() as folder:
    env = os.environ | {card.FOLDER: folder, "LD_PRELOAD": str(library)}
    paths = [str(card.HERE / "site"), str(card.ROOT), os.environ.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    env["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"  # It would ask NVML, which is not simulated.
    sys.exit(subprocess.call([sys.executable, "-X", "faulthandler", *sys.argv[1:]], env=env))
