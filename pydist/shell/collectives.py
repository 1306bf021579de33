"""Moved."""

from pydist.shell.helpers.collectives import appears as appears  # SHIM
from pydist.shell.helpers.collectives import average as average  # SHIM
from pydist.shell.helpers.collectives import barrier as barrier  # SHIM
from pydist.shell.helpers.collectives import is_shared_disk as is_shared_disk  # SHIM
from pydist.shell.helpers.collectives import share as share  # SHIM
