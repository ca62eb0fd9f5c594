"""The Flask app: LibreTranslate's API, its OpenAPI document, metrics, and a web page."""

import json
import logging
import threading
import traceback
from collections.abc import Collection, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, NoReturn

import flask
import prometheus_client
from werkzeug.exceptions import Forbidden, HTTPException, ServiceUnavailable

from nmtcore.errors import UserError
from nmtcore.inference.translator import Translator
from nmtcore.settings import Settings
from torchnmt.serve import DEFAULT_QUEUE_SIZE, keys, schema
from torchnmt.serve.deployment import Deployment
from torchnmt.serve.metrics import Metrics
from torchnmt.serve.request_log import REQUEST_ID_HEADER, RequestRecord
from torchnmt.serve.service import Service

_LOGGER = logging.getLogger(__name__)
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_MAX_ERROR_LENGTH = 10_000  # A validation error names each invalid entry of a glossary.
_JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), sort_keys=True)


class _Request(flask.Request):
    def __init__(self, environ: dict[str, Any]) -> None:
        super().__init__(environ)
        self.record = RequestRecord(environ.get("HTTP_X_REQUEST_ID"))


def _get_request() -> _Request:
    """The object behind `flask.request`, a proxy that makes each attribute access slow."""
    return flask.request._get_current_object()  # type: ignore[attr-defined]


def _build_json_response(content: object) -> flask.Response:
    """Encode incrementally, which stops early at MAX_RESPONSE_BYTES and lets other threads run."""
    body = bytearray()
    for chunk in _JSON_ENCODER.iterencode(content):
        body += chunk.encode()
        if len(body) >= schema.MAX_RESPONSE_BYTES:
            raise UserError(
                f"the reply is larger than {schema.MAX_RESPONSE_BYTES:,} bytes; "
                "send the request in parts, or ask for fewer alternatives"
            )
    body += b"\n"
    return flask.Response(bytes(body), content_type="application/json")


def _check_api_key(request: _Request, valid_keys: Collection[str], body_key: object = None) -> None:
    if not valid_keys:
        return
    key = (
        body_key
        or request.args.get("api_key")
        or request.headers.get("Authorization", "").removeprefix("Bearer ")
    )
    if not keys.is_valid_key(key, valid_keys):
        # Clients compare the message with LibreTranslate's.
        raise Forbidden("Invalid API key" if key else "the API key is missing")


def _parse_request[Fields: Settings](
    request: _Request, fields_type: type[Fields], valid_keys: Collection[str]
) -> Fields:
    is_form = request.mimetype in schema.FORM_MEDIA_TYPES or (request.query_string and "q" in request.args)
    fields = (
        _read_form_fields(request) if is_form else schema.parse_json_object(request.get_data(), "the body")
    )
    _check_api_key(request, valid_keys, fields.get("api_key"))
    return fields_type.parse(fields)


def _read_form_fields(request: _Request) -> dict[str, Any]:
    form = request.values
    if "q" not in form:
        raise UserError("the form has no field q; to send JSON, set Content-Type: application/json")
    # A field given twice becomes a list, so that no value is dropped.
    return {key: values[0] if len(values) == 1 else values for key, values in form.lists()}


def create_app(
    translators: Sequence[Translator],
    glossaries: Sequence[Path] = (),
    api_keys: Collection[str] | None = None,
    queue: int = DEFAULT_QUEUE_SIZE,
    origins: Collection[str] = (),
    stopping: threading.Event | None = None,
    **search: Any,
) -> flask.Flask:
    """Create the WSGI app. It may be created before a fork, and changes no process-wide state.

    It logs each request to the logger "torchnmt.serve.requests", at level INFO.

    Args:
        translators: The models to serve, from `torchnmt.load`. No two may share a direction.
        glossaries: Glossary files, each applied to the directions whose languages it has.
        api_keys: The accepted keys; empty disables authentication. None reads TORCHNMT_API_KEYS.
        queue: The maximum number of short requests in flight, beyond which the status is 429.
            The limit for long requests is an eighth of it.
        origins: The origins allowed by CORS; "*" allows any.
        stopping: Once this event is set, new requests get status 503.
        **search: Fields of SearchOptions, as the defaults that a request may override.

    Raises:
        UserError: Two models share a direction, or a glossary, TORCHNMT_API_KEYS or `search` is invalid.
    """
    deployment = Deployment(translators, glossaries, keys.read_keys() if api_keys is None else api_keys)
    return build_app(Service(deployment, Metrics(), queue, search), origins, stopping)


def build_app(service: Service, origins: Collection[str], stopping: threading.Event | None) -> flask.Flask:
    """The app for `service`. Each request reads `service.deployment` once, so a reload cannot split it."""
    metrics = service.metrics
    app = flask.Flask(__name__, static_folder="page", static_url_path="/page")
    app.request_class = _Request
    app.config.update(
        MAX_CONTENT_LENGTH=schema.MAX_REQUEST_BYTES, MAX_FORM_MEMORY_SIZE=schema.MAX_REQUEST_BYTES
    )
    openapi_document = schema.build_openapi_document()
    # Clients recognise a compatible server by this title.
    libretranslate_spec = schema.build_openapi_document(title="LibreTranslate")

    @app.before_request
    def reject_if_stopping() -> None:
        if stopping and stopping.is_set():
            raise ServiceUnavailable("the server is stopping", retry_after=1)

    @app.post("/translate")
    def translate() -> flask.Response:
        request, deployment = _get_request(), service.deployment
        fields = _parse_request(request, schema.TranslateRequest, deployment.api_keys)
        is_disconnected = request.environ.get("waitress.client_disconnected")
        return _build_json_response(
            service.translate(fields, deployment.router, request.record, is_disconnected)
        )

    @app.post("/detect")
    def detect() -> list[dict[str, Any]]:
        request, deployment = _get_request(), service.deployment
        fields = _parse_request(request, schema.DetectRequest, deployment.api_keys)
        return service.detect(fields, deployment.router, request.record)

    @app.get("/languages")
    def list_languages() -> list[dict[str, object]]:
        return service.deployment.router.list_languages()

    @app.get("/models")
    def list_models() -> list[dict[str, Any]]:
        deployment = service.deployment
        _check_api_key(_get_request(), deployment.api_keys)
        return deployment.list_models()

    @app.get("/frontend/settings")
    def get_frontend_settings() -> dict[str, Any]:
        return service.deployment.get_frontend_settings()

    @app.post("/suggest")
    @app.post("/translate_file")
    def reject_disabled_feature() -> NoReturn:
        raise Forbidden("suggestions and file translation are disabled on this server")

    @app.get("/spec")
    def get_spec() -> dict[str, Any]:
        return libretranslate_spec

    @app.get("/health")
    def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/openapi.json")
    def get_openapi_document() -> dict[str, Any]:
        return openapi_document

    @app.get("/metrics")
    def get_metrics() -> flask.Response:
        _check_api_key(_get_request(), service.deployment.api_keys)
        text = prometheus_client.generate_latest(metrics.registry)
        return flask.Response(text, content_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/")
    def get_page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.after_request
    def finalize_response(response: flask.Response) -> flask.Response:
        request = _get_request()
        route = request.url_rule.rule if request.url_rule else "other"
        seconds = request.record.get_elapsed_seconds()
        metrics.get_request_histogram(route, response.status_code).observe(seconds)
        request.record.write(request.method, route, response.status_code, seconds)
        for name, value in _SECURITY_HEADERS.items():
            response.headers.add(name, value)
        response.headers.add(REQUEST_ID_HEADER, request.record.request_id)
        if origins:
            response.vary.add("Origin")
            if request.origin and (request.origin in origins or "*" in origins):
                response.access_control_allow_origin = "*" if "*" in origins else request.origin
                response.headers["Access-Control-Allow-Headers"] = (
                    f"Authorization, Content-Type, {REQUEST_ID_HEADER}"
                )
                response.headers["Access-Control-Expose-Headers"] = f"Retry-After, {REQUEST_ID_HEADER}"
        return response

    @app.errorhandler(UserError)
    def handle_user_error(error: UserError) -> tuple[dict[str, str], int]:
        return {"error": str(error)[:_MAX_ERROR_LENGTH]}, 400

    @app.errorhandler(CancelledError)
    def handle_disconnect(error: CancelledError) -> tuple[dict[str, str], int]:
        return {"error": "the client closed the connection"}, 499  # nginx's status, for the log and metrics

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> tuple[dict[str, str | None], int, list[tuple[str, str]]]:
        size_message = f"the body is larger than {schema.MAX_REQUEST_BYTES:,} bytes"
        headers = [header for header in error.get_headers() if header[0] != "Content-Type"]
        return {"error": size_message if error.code == 413 else error.description}, error.code or 500, headers

    @app.errorhandler(Exception)
    def handle_internal_error(error: Exception) -> tuple[dict[str, str], int]:
        # Omit the exception's message, which may contain a user's text.
        _LOGGER.error(
            "id=%s %s in\n%s",
            _get_request().record.request_id,
            type(error).__name__,
            "".join(traceback.format_tb(error.__traceback__)),
        )
        return {"error": "the server failed to answer this request"}, 500

    return app
