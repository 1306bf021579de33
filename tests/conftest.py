import os

import pytest
from hypothesis import HealthCheck, settings

from pydist import PydistError
from pydist.shell.checkpoints.folder import locate

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def hub():
    """The folder of a hub model. Where the hub cannot be reached, the test is skipped."""

    def download(name):
        try:
            return locate(name)
        except PydistError as error:
            pytest.skip(str(error))

    return download
