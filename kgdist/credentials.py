"""Passwords and tokens in URLs. A config holds stand-ins for such URLs, and a message is cleaned before it is shown."""

import itertools
import re
from urllib.parse import unquote

MASK = "***"
_URL = re.compile(r"pipe:|[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"(?<=\w:/)\S*[^\s'\"),.:;]")  # a `Path` leaves one slash of the two
# A URL after its scheme. A password may hold any sign unescaped, so it is taken to last as long as it can.
_PARTS = re.compile(r"(/*+)(?:([^/?#:]*+:.*|[^/?#]*)@)?([^?#]*[?#]?)(.*)", re.DOTALL)
_SHORTEST = 6  # characters of a secret that is looked for outside its URL

_originals: dict[str, str] = {}  # by stand-in
_secrets: set[str] = set()


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def _masked(url: str, mask: str = MASK) -> tuple[str, list[str]]:
    """What follows a scheme, without its user info and its query; and those two."""
    slashes, user, place, query = _PARTS.fullmatch(url).groups("")  # type: ignore[union-attr]
    if "?" in user:  # then the @ may be one of the query's
        return slashes + mask, [user, place, query]
    return f"{slashes}{user and mask + '@'}{place}{query and mask}", [user, query]


def hidden(location: str) -> str:
    """A stand-in that may be stored and shown, and that `revealed` takes back within this process.

    Any word of a `pipe:` command may be a secret, so only its program is named.
    """
    if not is_url(location) or location in _originals:
        return location
    scheme, _, rest = location.partition(":")
    for mask in itertools.chain([MASK], (f"{MASK}{number}" for number in itertools.count(2))):
        if scheme == "pipe":
            program = re.match(r"\s*[\w./-]+\s|", rest)[0]  # type: ignore[index]
            shown, secrets = program + mask, [part for url in _URL_IN_TEXT.findall(rest) for part in _masked(url)[1]]
        else:
            shown, secrets = _masked(rest, mask)
        if shown == rest or _originals.setdefault(stand_in := f"{scheme}:{shown}", location) == location:
            break
    parts = (part for secret in secrets for part in (secret, *re.split(r"^[^:=]*:|(?:^|&)[^&=]*=", secret)))
    _secrets.update(form for part in parts for form in (part, unquote(part)) if len(form) >= _SHORTEST)
    return location if shown == rest else stand_in


def revealed(location: str) -> str:
    return _originals.get(location, location)


def redacted(message: str) -> str:
    """Without the user info and the query of any URL, or a secret that `hidden` has seen."""
    for secret in sorted(_secrets.copy(), key=len, reverse=True):
        message = message.replace(secret, MASK)
    return _URL_IN_TEXT.sub(lambda url: _masked(url[0])[0], message)
