import os

import pytest
from hypothesis import HealthCheck, settings

from pydist import PydistError
from pydist.checkpoint.storage.lookup import locate

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# An S3 client that has no keys asks a cloud's metadata address for some. With these, a URL in a
# test that has no server of its own reaches only a port of this machine that is never open.
os.environ.update(
    AWS_ACCESS_KEY_ID="made-up",
    AWS_SECRET_ACCESS_KEY="also-made-up",
    AWS_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:0",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if hasattr(item.function, "body") or {"ranks", "run"} <= {*item.function.__code__.co_names}:
            item.add_marker("slow")  # It starts processes.
    unasked = [
        name
        for name in ("gpu", "netns", "engines", "stacks", "store", "wide")
        if name not in config.option.markexpr
    ]
    left_out = {item for item in items if any(map(item.get_closest_marker, unasked))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def hub():
    """The folder of a hub model. Where the hub cannot be reached, the test is skipped."""

    def download(name):
        try:
            return locate(name)
        except PydistError as error:
            pytest.skip(str(error))

    return download
