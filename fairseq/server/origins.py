"""Refusing the requests that a page of another site can make a browser send."""

import re
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.requests import Request

from fairseq.config.server import ServerConfig, is_loopback

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?")


class OriginPolicy:
    def __init__(self, config: ServerConfig) -> None:
        self._allowed_hosts = frozenset(host.lower().strip("[]") for host in config.allowed_hosts)
        self._allowed_origins = config.allowed_origins
        # On another address, the server's names are unknown, and keys protect it.
        self._checks_host = is_loopback(config.host) or bool(config.allowed_hosts)

    def require_allowed(self, request: Request) -> None:
        """The Host check defeats DNS rebinding, and the others defeat cross-site request forgery."""
        headers = request.headers
        host = headers.get("host", "").lower()
        if self._checks_host and not _is_allowed_host(host, self._allowed_hosts):
            raise HTTPException(403, "the Host header does not name this server; see --allowed-hosts")
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if site:
            is_same_origin = site in ("same-origin", "none")
        else:  # browsers send Sec-Fetch-Site only to HTTPS and loopback addresses
            is_same_origin = origin is None or origin.partition("://")[2] == host
        is_link_to_page = request.method == "GET" and request.scope["path"] == "/"
        if not (is_same_origin or is_link_to_page or origin in self._allowed_origins):
            raise HTTPException(403, "requests from pages of other origins are refused; see --allowed-origins")


@lru_cache(maxsize=16)
def _is_allowed_host(header: str, allowed_hosts: frozenset[str]) -> bool:
    if (match := _HOST_HEADER.fullmatch(header)) is None:
        return False
    name = match[1] or match[2]
    return is_loopback(name) or name in allowed_hosts
