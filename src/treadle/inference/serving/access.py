"""Who may use the server: the address on which it listens, its key, and its refusal of other sites' pages."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from treadle.errors import InputError
from treadle.inference.serving.limits import ApiError

OPEN_PATHS = ("/", "/health")  # These need no key. The page asks for one.


def check_access(host: str, port: int, api_key: str | None) -> None:
    """Raise InputError unless it is safe to serve at this address with this key."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise InputError("--api-key must be ASCII letters, digits or punctuation, with no spaces, and not empty.")
    if api_key is None and not _is_loopback(host):
        raise InputError(f"--host {host} may be open to other machines. Set TREADLE_API_KEY, or add --api-key.")
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, and not {port}.")


@contextmanager
def bound_socket(host: str, port: int) -> Iterator[socket.socket]:
    """Yield a socket that has this address, and does not listen yet."""
    with ExitStack() as stack:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            # asyncio sends small writes at once only if the socket names its protocol.
            listener = stack.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1" if host.lower() == "localhost" else host, port))
        except OSError as error:
            raise unusable_address(host, port, error) from None
        yield listener


def unusable_address(host: str, port: int, error: OSError) -> InputError:
    return InputError(f"Can't listen on {host}, port {port}: {error.strerror}. Choose another --port or --host.")


def check_request(method: str, path: str, headers: Mapping[str, str], api_key: str | None) -> None:
    """Raise ApiError unless a request may be answered.

    Without a key, any page in the user's browser could reach loopback, by a form or by pointing its own name there.
    """
    if api_key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        digests = [hashlib.sha256(each.encode()).digest() for each in (given.strip(), api_key)]
        if path not in OPEN_PATHS and not (hmac.compare_digest(*digests) and scheme.lower() == "bearer"):
            message = "The key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        return
    host = headers.get("host", "")
    if not _is_loopback(re.sub(r":\d+\Z", "", host).strip("[]")):
        raise ApiError("A server without a key answers only to localhost. Start it with --api-key.", status=403)
    is_foreign = headers.get("origin", f"http://{host}") != f"http://{host}"
    if method != "GET" and (is_foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")):
        raise ApiError("A server without a key does not answer other sites' pages.", status=403)


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
