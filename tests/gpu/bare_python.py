"""Makes an environment that has only what a machine with a GPU is asked to have.

python -m tests.gpu.bare_python FOLDER

That is this environment's torch and numpy, with what they need. They are linked, and not copied.
"""

import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def needed_by(requirement):
    """The distribution of a requirement, and those of all that it needs."""
    found = distribution(requirement.name)
    yield found
    extras = requirement.extras or [""]
    for needed in map(Requirement, found.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in extras):
            yield from needed_by(needed)


def main(folder):
    venv.create(folder, clear=True, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    wanted = [found for name in ("torch", "numpy") for found in needed_by(Requirement(name))]
    tops = {file.parts[0] for found in wanted for file in found.files} - {"..", "__pycache__"}
    for top in tops:
        (site / top).symlink_to(wanted[0].locate_file(top))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
