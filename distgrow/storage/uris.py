"""Credentials in URIs, which must reach the storage and no message."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

# A secret may hold `/`, `?` and `@`, so the credentials reach to the last `@` before the options.
_URI = re.compile(
    r"""(?P<scheme>[A-Za-z][\w+.-]*):/+
    (?:(?P<credentials>[^/:@?]*(?::(?!\d{1,5}/)[^@]*(?:(?!\?\w+=).)*)?)@)?
    (?P<path>[^?]*)
    (?:\?(?P<options>.*))?""",
    re.VERBOSE | re.DOTALL,
)


class Uri(NamedTuple):
    scheme: str
    credentials: str
    path: str  # from the bucket on
    options: str

    @staticmethod
    def of(text: str) -> "Uri | None":
        match = _URI.search(text)
        return None if match is None else Uri(*(part or "" for part in match.groups()))

    @property
    def shown(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def secrets(self) -> list[str]:
        """The parts that `shown` leaves out."""
        return [part for part in (f"{self.credentials}@", f"?{self.options}") if len(part) > 1]

    @property
    def escaped(self) -> str:
        """People write keys with spaces and accents, and secrets with slashes, as they are."""
        user, colon, secret = self.credentials.partition(":")
        credentials = f"{quote(user, safe='%')}{colon}{quote(secret, safe='%')}@" if self.credentials else ""
        rest = f"{self.path}?{self.options}" if self.options else self.path
        return f"{self.scheme}://{credentials}{quote(rest, safe='%/:?&=@+,;[]')}"


def without_secrets(name: str) -> str:
    """A URI without the credentials before its bucket and the options after its path."""
    uri = Uri.of(name) if "://" in name else None
    return name if uri is None else uri.shown


def redacted(message: str, names: Iterable[str]) -> str:
    """A message that may quote these names, without the secrets of the URIs among them."""
    for uri in filter(None, map(Uri.of, names)):
        for form in filter(None, (uri, Uri.of(uri.escaped))):
            for secret in form.secrets:
                message = message.replace(secret, "").replace(repr(secret)[1:-1], "")
    return message
