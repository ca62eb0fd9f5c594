"""Request ids, the request log, and the handler that writes it to stderr."""

import logging
import os
import re

import pytest

from tests.support.copy_translator import create_copy_translator
from torchnmt.serve import stderr_log
from torchnmt.serve.app import create_app

LOGGER_NAME = "torchnmt.serve.requests"


@pytest.fixture
def client(caplog):
    caplog.set_level(logging.INFO, LOGGER_NAME)
    return create_app([create_copy_translator()], api_keys=["k3y"]).test_client()


def test_a_request_logs_one_line_without_its_text_or_key(client, caplog):
    response = client.post("/translate?q=Secret+dog&api_key=k3y", headers={"X-Request-ID": "trace-1"})
    assert response.headers["X-Request-ID"] == "trace-1"
    (message,) = caplog.messages
    assert re.fullmatch(
        r"id=trace-1 method=POST route=/translate status=200 duration_ms=[\d.]+ "
        r"direction=en:de characters=10",
        message,
    )


@pytest.mark.parametrize("request_id", ["", "a status=200", "a\n", "a\x1b[2J", "é", "%s", "a" * 129])
def test_client_values_cannot_forge_a_line(client, caplog, request_id):
    environment = {"HTTP_X_REQUEST_ID": request_id}
    responses = [client.open("/a%0Ab", method="FORGED", environ_overrides=environment) for _ in range(2)]
    ids = [response.headers["X-Request-ID"] for response in responses]
    assert ids[0] != ids[1]
    assert re.fullmatch("[0-9a-f]{16}", ids[0])
    assert re.fullmatch(
        rf"id={ids[0]} method=other route=other status=404 duration_ms=[\d.]+ direction=- characters=0",
        caplog.messages[0],
    )


def test_create_app_does_not_configure_logging():
    root_handlers = list(logging.root.handlers)
    create_app([create_copy_translator()]).test_client().get("/health")
    logger = logging.getLogger(LOGGER_NAME)
    assert (logger.handlers, logger.level, logging.root.handlers) == ([], logging.NOTSET, root_handlers)


def test_records_over_the_buffer_size_are_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(stderr_log, "MAX_PENDING_RECORDS", 2)
    monkeypatch.setattr(stderr_log, "WRITE_INTERVAL_SECONDS", 60)
    read_descriptor, write_descriptor = os.pipe()
    handler = stderr_log.BackgroundHandler(write_descriptor)
    for index in range(5):
        handler.handle(logging.makeLogRecord({"msg": f"line {index}"}))
    handler.close()
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as pipe:
        first, second, warning = pipe.read().splitlines()
    assert (first, second) == ("line 0", "line 1")
    assert "3 log lines were dropped" in warning
