"""How requests reach an object store, and what is kept out of its errors.

Over plain HTTP a proxy would read each request, with its session token and its weights, and the
keys that a cloud's metadata service hands out. So `http_proxy` is never used. `https_proxy` is,
since it only carries a tunnel.
"""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

from pydist.checkpoint.formats.urls import StoreUrl, without_secrets

_CLOUDS: dict[str, tuple[str, ...]] = {
    "s3": ("AWS",),
    "s3a": ("AWS",),
    "gs": ("GOOGLE",),
    "az": ("AZURE",),
    "adl": ("AZURE",),
    "azure": ("AZURE",),
    "abfs": ("AZURE",),
    "abfss": ("AZURE",),
}
"""By scheme, how the names of a store's environment variables begin."""
_ANY_CLOUD = ("AWS", "GOOGLE", "AZURE")

_OWN_MACHINE = (
    "localhost",
    "127.0.0.0/8",
    "::1",
    "169.254.0.0/16",
    "fd00:ec2::/32",
    "metadata.google.internal",
)
"""Loopback, and the metadata services, all of which speak plain HTTP."""
_EVERY_HOST = ("*", "0.0.0.0/0", "::/0")
_TRUE_WORDS = ("1", "true", "on", "yes", "y")
_UNUSED_PROXY = "http://127.0.0.1:0"

_SECRET_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE)_\w*(SECRET|TOKEN|PASSWORD|KEY|SAS)(_KEY)?")


class _Variable(NamedTuple):
    """An environment variable that is set."""

    name: str
    value: str


def _setting(clouds: tuple[str, ...], suffix: str) -> _Variable | None:
    """The first variable `<cloud>_<suffix>` that is set, such as AWS_PROXY_URL."""
    for cloud in clouds:
        name = f"{cloud}_{suffix}"
        value = os.environ.get(name, "").strip()
        if value:
            return _Variable(name, value)
    return None


def _plain_endpoints(url: StoreUrl, clouds: tuple[str, ...]) -> list[str]:
    """The URLs that this store may be reached at without TLS."""
    endpoints = [f"{url.scheme}://{url.bucket}"]
    for variable, value in os.environ.items():
        if variable.startswith(clouds) and re.search("ENDPOINT|BASE_URL|FULL_URI", variable):
            endpoints.append(value.strip())
    return [endpoint for endpoint in endpoints if endpoint.lower().startswith("http://")]


def _proxy_options(clouds: tuple[str, ...], plain_endpoints: list[str]) -> dict[str, str]:
    """obstore's proxy: the one that a cloud's own variable names, or else an HTTPS tunnel."""
    explicit = _setting(clouds, "PROXY_URL")
    if explicit:
        excludes = _setting(clouds, "PROXY_EXCLUDES")
        return {"proxy_url": explicit.value, "proxy_excludes": excludes.value if excludes else ""}

    proxies = getproxies_environment()
    tunnel = proxies.get("https") or proxies.get("all")
    excluded = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    if tunnel is None or "*" in excluded:
        # The client reads the environment's proxies unless it is given one of its own, so it
        # is given one from which every host is exempt.
        return {"proxy_url": _UNUSED_PROXY, "proxy_excludes": ",".join(_EVERY_HOST)}
    excluded += _OWN_MACHINE
    excluded += [urlsplit(endpoint).hostname or "" for endpoint in plain_endpoints]
    return {"proxy_url": tunnel, "proxy_excludes": ",".join(excluded)}


def client_options(url: StoreUrl) -> dict[str, Any]:
    """obstore's options for TLS and proxies. Once it is given any, it reads none by itself."""
    clouds = _CLOUDS.get(url.scheme, _ANY_CLOUD)
    plain_endpoints = _plain_endpoints(url, clouds)
    options: dict[str, Any] = _proxy_options(clouds, plain_endpoints)

    # An endpoint that is written with http:// is taken as meant, unless the user forbids that.
    allowance = _setting(clouds, "ALLOW_HTTP")
    options["allow_http"] = not allowance or allowance.value.lower() in _TRUE_WORDS
    return options


def why_http_is_refused(url: StoreUrl) -> str:
    """The end of an error's message, where the store's endpoint is one that the user forbids."""
    clouds = _CLOUDS.get(url.scheme, _ANY_CLOUD)
    allowance = _setting(clouds, "ALLOW_HTTP")
    plain_endpoints = _plain_endpoints(url, clouds)
    if allowance is None or not plain_endpoints or client_options(url)["allow_http"]:
        return ""
    variable, value = allowance
    return (
        f"; {plain_endpoints[0]} is plain HTTP, which {variable}={value} forbids, so give an "
        f"https:// endpoint or set {variable}=true"
    )


def without_keys(message: str) -> str:
    """A client's error without secrets. A store that rejects a signature quotes the request."""
    for variable, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(variable) and len(value) >= 8:
            message = message.replace(value, "***")
    message = re.sub(r"(?i)(x-amz-security-token:)\S+", r"\1***", message)
    message = re.sub(r"<(\w+Bytes|Token-\d+)>[^<]*", r"<\1>***", message)
    return without_secrets(message)
