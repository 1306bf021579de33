"""`make gpu-pack` copies this beside its wheels. It needs a Python that has torch and numpy.

python run.py [--simulated] [PART ...]
"""

import os
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

os.chdir(here := Path(__file__).resolve().parent)
have = {each.name.lower().replace("-", "_") for each in distributions()} - {"pydist"}
for wheel in Path("wheels").glob("*.whl"):
    if wheel.name.partition("-")[0].lower() not in have:
        zipfile.ZipFile(wheel).extractall("site")
for program in Path("site").glob("*.data/scripts/*"):
    program.chmod(0o755)
    os.environ["PATH"] += f"{os.pathsep}{here / program.parent}"
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(here / "site"), str(here), os.getenv("PYTHONPATH", "")]
)
parts = [word for word in sys.argv[1:] if word != "--simulated"]
card = ["-m", "tests.card"] if "--simulated" in sys.argv else []
os.execv(sys.executable, [sys.executable, *card, "-m", "tests.gpu", *parts])
