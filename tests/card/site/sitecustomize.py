"""Every Python process on the simulated card needs its operators, however it was started."""

import sys

if not any("resource_tracker" in word for word in sys.orig_argv):
    import tests.card.operators  # noqa: F401
