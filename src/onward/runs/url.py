"""Tells a URL from a path, and keeps keys out of the names that are logged and stored."""

import os
import re

from onward.base.errors import UsageError
from onward.base.secrets import MASK, masked

_SCHEME = r"[a-zA-Z][\w+.:-]+:"
_KEYS = re.compile(r"(?<=://)[^/@:]*:.*(?=@)|(?<=\?).*=.*")  # "user:password@", or a query such as a signature


def is_url(name: str | os.PathLike[str]) -> bool:
    return re.match(_SCHEME + "//", os.fspath(name)) is not None


def without_keys(text: str) -> str:
    """Hides the keys in a URL, or in a library's complaint about one."""
    return masked(_KEYS.sub(MASK, text))


def checked_url(url: str) -> str:
    """Gives a URL without its final slash. Refuses one that holds keys, or goes through a cache."""
    if _KEYS.search(url):
        raise UsageError(
            f"{without_keys(url)} holds a password or a query, which would be logged with the run's name; give those "
            "in the environment, as AWS_SECRET_ACCESS_KEY or FSSPEC_SFTP_PASSWORD, or in fsspec's config"
        )
    if re.search(r"(^|::)\w*cached?::", url):
        raise UsageError(f"{url} goes through a cache, which would hide what a trainer writes; leave that part out")
    return url.rstrip("/")


def refuse_url(name: str) -> None:
    """Refuses a URL where only a path will do, also one that has lost a slash, as `Path("s3://bucket")` has."""
    if is_url(name):
        raise UsageError(f"{without_keys(name)} is a URL, but this needs a path on a mounted file system")
    if re.match(_SCHEME + "/", name) and not os.path.exists(name):
        meant = without_keys(name.replace(":/", "://", 1))
        raise UsageError(f"{meant} is a URL that has lost a slash, as it does in a Path; give it as a string")
