"""The dashboard's web server."""

import ipaddress
import logging
import signal
import sys

import flask
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from common.config.settings import Settings
from common.errors import UserError
from common.process.logs import configure_logging
from common.store.connection import StoreUnavailable, cluster_server, node_server
from common.store.fleet import Fleet
from services.dashboard.api import add_routes, reply

log = logging.getLogger(__name__)

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(settings: Settings) -> flask.Flask:
    app = flask.Flask(__name__, static_url_path="")
    app.get("/", endpoint="page")(lambda: app.send_static_file("index.html"))
    app.get("/health", endpoint="health")(lambda: reply({"alive": True}))
    add_routes(app, Fleet(cluster_server(settings) or node_server(settings, timeout=3)))
    app.register_error_handler(UserError, lambda error: reply({"error": str(error)}, 400))
    app.register_error_handler(StoreUnavailable, lambda error: reply({"error": str(error)}, 503))
    app.register_error_handler(HTTPException, lambda e: reply({"error": e.description}, e.code))

    @app.before_request
    def refuse_other_names() -> None:
        # A web page whose name is made to resolve to 127.0.0.1 could otherwise read the fleet.
        name = flask.request.host.rpartition(":")[0] or flask.request.host
        if _is_loopback(settings.dashboard_host) and not _is_loopback(name.strip("[]")):
            flask.abort(403, "on loopback, open it as localhost; or set --dashboard-host")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    return app


def serve(settings: Settings) -> None:
    configure_logging(settings, "dashboard")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    app, host, port = build_app(settings), settings.dashboard_host, settings.dashboard_port
    try:
        server = create_server(
            app, host=host, port=port, max_request_body_size=1024, channel_timeout=30
        )
    except (OSError, ValueError) as error:
        fix = "check --dashboard-host and --dashboard-port"
        raise UserError(f"cannot listen on {host}:{port}: {error}; {fix}") from error
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    log.info("the dashboard is at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
    server.run()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
