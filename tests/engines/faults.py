"""A test asks an engine's worker to fail by writing a file."""

import os
import signal
import time
from pathlib import Path


def fail_if_asked():
    if (order := Path(os.environ["ENGINE_FAULT_FILE"])).exists():
        if order.read_text() == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if order.read_text() == "stall":
            while order.exists():
                time.sleep(0.05)
            return
        raise MemoryError("asked to fail")
