"""An object store's URL as a user writes it: a scheme, a bucket, and a name that is plain text.

As for the stores' own command lines, nothing in the name has a meaning: `#`, `?` and `%` are
characters like any other. A URL never carries a secret, since it appears in every message.
"""

import re
from typing import NamedTuple
from urllib.parse import quote

from pydist.core.errors import PydistError

# A password may contain slashes, and so is told from a port by not being a number.
_USER_AND_PASSWORD = re.compile(r"(?<=:/)(/?)[^\s/:]*:(?!\d*(?:/|\s|$))\S*@")
_USER_ALONE = re.compile(r"(?<!abfs)(?<!abfss)(?<!az)://[^\s/@]+@")
_SIGNED_QUERY = re.compile(
    r"([?&](?:[\w-]*[_-])?(?:sig|signature|credential|token|secret|password|access_key)=)[^&\s]+",
    re.IGNORECASE,
)


def without_secrets(text: object) -> str:
    """A URL, or a message that quotes URLs, with any password or signature blanked out."""
    shown = _USER_AND_PASSWORD.sub(r"\1***@", str(text))
    # Only Azure has a use for what stands before an @, which there names the container.
    shown = _USER_ALONE.sub("://***@", shown)
    return _SIGNED_QUERY.sub(r"\1***", shown)


class StoreUrl(NamedTuple):
    """The three parts of a URL such as `s3://bucket/runs/first`."""

    scheme: str
    bucket: str
    """A bucket, a container or a host."""
    name: str
    """The place within the bucket, with no slash at either end."""

    @classmethod
    def parse(cls, text: str) -> "StoreUrl":
        """Split a URL. One that has a secret in it, or that a store would misread, is refused."""
        scheme, _, rest = text.strip().partition(":")
        bucket, _, name = rest.strip("/").partition("/")
        url = cls(scheme.lower(), bucket, name)
        if without_secrets(url) != str(url):
            raise PydistError(
                f"{without_secrets(url)} has a password or a signature in it; leave that out, and "
                "give the keys in the environment, as in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY"
            )
        if not re.fullmatch(r"[\w.@:\[\]-]+", bucket):
            raise PydistError(f"{url} names no bucket: {bucket!r} cannot be the name of one")
        if name and {"", ".", ".."} & set(name.split("/")):
            raise PydistError(
                f"{url} has an empty part, '.' or '..', which a store would take for another "
                "name; write the name out"
            )
        return url

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.name}".rstrip("/")

    @property
    def escaped(self) -> str:
        """The URL for a client that parses it, from which that client gets the same name back."""
        return f"{self.scheme}://{self.bucket}/{quote(self.name)}"
