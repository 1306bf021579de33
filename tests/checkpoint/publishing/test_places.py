"""A place is probed before it is trusted, its name is text, and its keys stay secret."""

import errno
import os
import shutil
import subprocess
import sys
import traceback
from datetime import timedelta

import obstore
import pytest

import pydist
from pydist import Publisher, PydistError, cli
from pydist.checkpoint.formats.urls import without_secrets
from pydist.checkpoint.storage import bucket as buckets
from pydist.checkpoint.storage.lookup import open_storage
from tests.checkpoint.publishing import seaweed
from tests.checkpoint.publishing.versions import WHOLE, publish, read, steps
from tests.models import assert_same

NAMES = ["run", "run#1", "run#2", "run?a=1", "a b", "a%20b", "a%2Fb", "50%", "[r]un*", "é+@1:2"]
NORM = "model.norm.weight"
PASSWORD = "hunter2" + "/hunter2"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_a_name_stays_text(place, request):
    (first,) = steps(1)
    versions = [first | {NORM: first[NORM] * 0 + number} for number in range(len(NAMES))]
    for name, version in zip(NAMES, versions, strict=True):
        publish(f"{place}/{name}", [version])
    for name, version in zip(NAMES, versions, strict=True):
        assert_same(read(f"{place}/{name}"), version)

    if place.startswith("s3://"):
        client = seaweed.client(request.getfixturevalue("s3"))
        listed = obstore.list_with_delimiter(client, place.removeprefix("s3://bucket/"))
        folders = [prefix.partition("/")[2] for prefix in listed["common_prefixes"]]
    else:
        folders = os.listdir(place)
    assert sorted(folders) == sorted(NAMES)


@pytest.mark.parametrize("url", ["s3://bucket/a/../b", "s3://bucket/a//b", "s3://bucket#1/run"])
def test_a_name_that_a_store_would_change_is_refused(url):
    with pytest.raises(PydistError, match="write the name out|names no bucket"):
        open_storage(url)


@pytest.mark.parametrize(
    "url",
    [
        f"s3://key:{PASSWORD}@bucket/run",
        "https://hunter2@127.0.0.1:9/run",
        "az://container/run?sv=1&sig=hunter2",
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_shown(url, tmp_path, capsys):
    for call in (
        lambda: pydist.read_model(url),
        lambda: pydist.load_checkpoint(url, WHOLE),
        lambda: Publisher(url, steps(1)[0]),
    ):
        with pytest.raises(PydistError, match="has a password or a signature") as caught:
            call()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert cli.main(["convert", url, str(tmp_path)]) == 2
    assert cli.main(["plan", url, "--src=torch", "--dst=torch"]) == 2
    assert "hunter2" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "url",
    ["abfss://box@account.dfs.core.windows.net/run", "https://host:443/run@1", "s3://b/a:1@2?x=1"],
)
def test_what_only_looks_like_a_secret_is_kept(url):
    assert without_secrets(url) == url


def no_links(source, target):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.mark.parametrize("link", [no_links, shutil.copyfile])
def test_a_folder_without_working_hard_links_is_refused(tmp_path, monkeypatch, link):
    monkeypatch.setattr(os, "link", link)
    with pytest.raises(PydistError, match="publish to a place with working hard links"):
        Publisher(tmp_path, steps(1)[0])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.store
def test_a_store_is_probed_once_and_refused_if_it_ignores_the_condition(bucket, proxy):
    proxy.fault = lambda *_: "ignore the condition"
    with pytest.raises(PydistError, match="replaced a file.*If-None-Match"):
        Publisher(bucket, steps(1)[0])
    assert not open_storage(bucket).files("manifests")

    proxy.fault = lambda *_: None
    proxy.requests.clear()
    publish(bucket, steps(3))
    probes = [path for method, path, _ in proxy.requests if method == "PUT" and ".probe" in path]
    assert len(probes) == 2


@pytest.mark.store
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("names", [["http_proxy"], ["HTTP_PROXY", "HTTPS_PROXY"], ["all_proxy"]])
def test_plain_http_goes_through_no_proxy_unasked(s3, bucket, monkeypatch, host, names):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}:{s3}")
    with seaweed.proxy(s3) as proxy:
        for name in names:
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
        publish(bucket, versions := steps(1))
        assert_same(read(bucket), versions[0])
        assert proxy.requests == []

        monkeypatch.setenv("AWS_PROXY_URL", f"http://127.0.0.1:{proxy.server_port}")
        assert_same(read(bucket), versions[0])
        assert proxy.requests


@pytest.mark.store
def test_plain_http_can_be_forbidden(bucket, proxy, monkeypatch):
    for value in ("false", "0", "False"):
        monkeypatch.setenv("AWS_ALLOW_HTTP", value)
        with pytest.raises(PydistError, match=f"plain HTTP, which AWS_ALLOW_HTTP={value} forbids"):
            Publisher(bucket, steps(1)[0])
    assert proxy.requests == []
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    assert len(publish(bucket, steps(1))) == 1


@pytest.mark.store
def test_an_endpoints_password_is_not_shown(bucket, proxy, monkeypatch):
    monkeypatch.setattr(buckets, "_PATIENCE", timedelta(seconds=0.2))
    password = PASSWORD.replace("/", "")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:{password}@127.0.0.1:{proxy.server_port}")
    proxy.fault = lambda *_: "refuse"
    with pytest.raises(PydistError, match="cannot list") as caught:
        read(bucket)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


ASK_THE_HUB = """
import os, traceback, pydist
for name in ("some/model", "other/model"):
    try:
        pydist.read_model(name)
    except pydist.PydistError:
        traceback.print_exc()
    os.environ["no_proxy"] = "127.0.0.1"
"""


@pytest.mark.slow
def test_the_hubs_token_goes_to_no_proxy_and_its_password_into_no_error(tmp_path):
    with seaweed.proxy(None) as server:
        server.fault = lambda *_: "deny"
        address = f"127.0.0.1:{server.server_port}"
        environment = os.environ | {
            "HF_HOME": str(tmp_path),
            "HF_TOKEN": "hf_made_up",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "http_proxy": f"http://{address}",
        }

        def errors(endpoint):
            command = [sys.executable, "-c", ASK_THE_HUB]
            run = subprocess.run(
                command, env=environment | {"HF_ENDPOINT": endpoint}, capture_output=True, text=True
            )
            return run.stderr

        assert "no token was sent" in errors(f"http://{address}")
        sent = {
            "some/model" in path: "hf_made_up" in str(headers)
            for _, path, headers in server.requests
            if "/model" in path
        }
        assert sent == {True: False, False: True}
        assert "hunter2" not in errors(f"http://me:hunter2@{address}")
