"""Runs Python with a stack's packages in front: python -m tests.stacks STACK ARGUMENTS..."""

import os
import sys

from tests.stacks import environment

os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | environment(sys.argv[1]))
