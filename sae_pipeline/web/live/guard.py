"""Who may use the server: a browser on this machine that has the token, from the server's own pages."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
MOST_BYTES = 20_000_000
"""Of one request."""
_HOST_NAMES = (HOST, "localhost")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    # The report's data is in scripts, which any other page could otherwise load and read.
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_ASK_FOR_TOKEN = """<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>sae-pipeline</title><body style="font: 16px system-ui; margin: 2em">
<form><p>Open the address that <code>sae-pipeline serve</code> printed, or paste its token here.</p>
<input name="token" type="password" aria-label="Token" autofocus> <button>Open</button></form>"""


def refusal(status: int, reason: str) -> Response:
    return JSONResponse({"error": reason}, status)


class Guard:
    """Middleware that answers a request itself unless it may pass. It reads no body."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._answer(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _answer(self, request: Request) -> Response | None:
        headers = request.headers
        host = headers.get("host", "")
        # Any port passes, since an SSH tunnel may have another.
        if host.partition(":")[0] not in _HOST_NAMES:
            return refusal(400, f"This server answers only at {' and '.join(_HOST_NAMES)}. Use an SSH tunnel.")
        is_own_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
        is_from_own_page = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        is_following_a_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        if not is_own_origin or not (is_from_own_page or is_following_a_link):
            return refusal(403, "This server answers only its own pages.")

        cookie = f"sae-pipeline-{request.scope['server'][1]}"  # a browser shares cookies between ports
        if request.method == "GET" and self._is_token(request.query_params.get("token")):
            # The token leaves the address, so that a view can be shared without it.
            response = RedirectResponse(request.url.remove_query_params("token"), 303)
            response.set_cookie(cookie, self._token, httponly=True, samesite="lax")
            return response
        if not self._is_token(request.cookies.get(cookie)):
            if request.scope["path"].startswith("/api/"):
                return refusal(401, "The server has a new token. Open the address that it printed.")
            return HTMLResponse(_ASK_FOR_TOKEN, 401)

        if "transfer-encoding" in headers:
            return refusal(411, "A request must state its Content-Length.")
        if int(headers.get("content-length", 0)) > MOST_BYTES:
            return refusal(413, f"The input is over the limit of {MOST_BYTES // 10**6} MB. Use a smaller one.")
        return None

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), self._token.encode())
