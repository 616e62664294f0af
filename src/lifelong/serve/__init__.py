"""The HTTP server."""

import gc
import socket
from contextlib import suppress
from pathlib import Path

from lifelong import progress
from lifelong.errors import ConfigError, ResourceError, require_extra

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_MIN_TOKEN_LENGTH = 16


def serve_model(
    path: Path,
    *,
    host: str,
    port: int,
    token: str | None,
    allow_learning: bool,
    max_body_bytes: int,
    check_path: Path | None,
    max_drop: float,
) -> None:
    """Serve the model at `path` until the process is interrupted."""
    require_extra("serve", "fastapi", "uvicorn")
    if (allow_learning or host not in LOOPBACK_HOSTS or token) and len(token or "") < _MIN_TOKEN_LENGTH:
        raise ConfigError(
            f"LIFELONG_TOKEN must have at least {_MIN_TOKEN_LENGTH} characters, got {len(token or '')}. It is required "
            'for `allow_learning=True` and a non-loopback `host`. Clients send it as "Authorization: Bearer TOKEN".'
        )
    if check_path and not allow_learning:
        raise ConfigError("`check` applies only with `allow_learning=True`.")
    import uvicorn

    from lifelong.core.comparison import Gate
    from lifelong.serve.api import create_app
    from lifelong.serve.served_model import ServedModel

    served = ServedModel(path)
    if allow_learning:
        served.current.model.require_trainable()
    if check_path:
        Gate.open(served.current.model, check_path, None, {}, max_drop)  # reports invalid data before any request
    app = create_app(
        served,
        token=token,
        allow_learning=allow_learning,
        max_body_bytes=max_body_bytes,
        check_path=check_path,
        max_drop=max_drop,
    )
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise ResourceError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another `host` or `port`."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit it
    url = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
    progress.logger.info(f"Serving {path} at {url} (API reference: {url}/docs)")
    config = uvicorn.Config(app, http="h11", log_level="warning", access_log=False)  # httptools has no header limit
    gc.freeze()  # a full collection over the imported libraries would stall all requests
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
