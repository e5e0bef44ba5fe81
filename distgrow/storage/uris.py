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
    """The parts of `scheme://credentials@path?options`. Those that it lacks are empty."""

    scheme: str
    credentials: str
    path: str  # from the bucket on
    options: str

    @staticmethod
    def of(text: str) -> "Uri | None":
        """The first URI in a text, such as an argument of the command."""
        match = _URI.search(text)
        return None if match is None else Uri(*match.groups(default=""))

    @property
    def shown(self) -> str:
        """The form for messages."""
        return f"{self.scheme}://{self.path}"

    @property
    def secrets(self) -> list[str]:
        """The parts that `shown` leaves out."""
        secrets = []
        if self.credentials:
            secrets.append(f"{self.credentials}@")
        if self.options:
            secrets.append(f"?{self.options}")
        return secrets

    @property
    def escaped(self) -> str:
        """The form for pyarrow. People write keys with spaces, and secrets with slashes, as they are."""
        credentials = ""
        if self.credentials:
            user, colon, secret = self.credentials.partition(":")
            credentials = f"{quote(user, safe='%')}{colon}{quote(secret, safe='%')}@"
        rest = f"{self.path}?{self.options}" if self.options else self.path
        return f"{self.scheme}://{credentials}{quote(rest, safe='%/:?&=@+,;[]')}"


def without_secrets(name: str) -> str:
    """A URI without the credentials before its bucket and the options after its path."""
    uri = Uri.of(name) if "://" in name else None
    return name if uri is None else uri.shown


def redacted(message: str, names: Iterable[str]) -> str:
    """A message that may quote these names, without the secrets of the URIs among them."""
    for name in names:
        uri = Uri.of(name)
        if uri is None:
            continue
        escaped = Uri.of(uri.escaped) or uri
        for secret in uri.secrets + escaped.secrets:
            as_in_repr = repr(secret)[1:-1]
            message = message.replace(secret, "").replace(as_in_repr, "")
    return message
