"""The page at `/`. It is static, and gets the key's adapters and languages from the API."""

import hashlib
import re
from base64 import b64encode
from importlib.resources import files

from starlette.responses import HTMLResponse

_HTML = files("fairseq.server").joinpath("page.html").read_text(encoding="utf-8")


def _hash_element(tag: str) -> str:
    [content] = re.findall(f"<{tag}>(.*?)</{tag}>", _HTML, re.DOTALL)
    return f"'sha256-{b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


def create_page_response() -> HTMLResponse:
    """The policy allows only the page's own script and style, and requests to this server."""
    policy = (
        f"default-src 'none'; script-src {_hash_element('script')}; style-src {_hash_element('style')}; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(_HTML, headers={"Content-Security-Policy": policy})
