"""Shared batches, fair scheduling and the queue limit, with a model whose searches the test can block."""

import concurrent.futures
import threading
import time

import pytest

from tests.support.copy_translator import create_copy_translator
from tests.support.processes import wait_until
from torchnmt.serve.app import create_app


class BlockingServer:
    """A server whose search blocks on the word "slow" until `release` is set, and raises on "secret"."""

    def __init__(self, pool, queue):
        self.translator = create_copy_translator()
        self.release = threading.Event()
        self._pool = pool
        self.started = threading.Semaphore(0)
        engine = self.translator.engine
        search = engine.search

        def blocking_search(*arguments):
            result = search(*arguments)
            text = self.translator.tokenizer.decode(result[0].ravel().tolist())
            if "slow" in text:
                self.started.release()
                assert self.release.wait(30)
            if "secret" in text:
                raise RuntimeError(text)
            return result

        engine.search = blocking_search
        self.app = create_app([self.translator], queue=queue)

    def submit_request(self, q, **fields):
        return self._pool.submit(self.app.test_client().post, "/translate", json={"q": q, **fields})

    def submit_blocking_request(self, q):
        """Submit `q`, and return its future once its search is blocked."""
        future = self.submit_request(q)
        assert self.started.acquire(timeout=30)
        return future

    def wait_until_in_flight(self, count, lane="short"):
        sample = f'under_way{{lane="{lane}"}} {count}.0'
        wait_until(lambda: sample in self.app.test_client().get("/metrics").text, timeout=30)
        time.sleep(0.1)


@pytest.fixture
def server():
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        blocking_server = BlockingServer(pool, queue=16)
        yield blocking_server
        blocking_server.release.set()


def test_queued_requests_share_batches_and_a_full_queue_returns_429(server):
    texts = ["slow a", "slow b", *(f"dog {index}" for index in range(14))]
    futures = [*map(server.submit_blocking_request, texts[:2]), *map(server.submit_request, texts[2:])]
    server.wait_until_in_flight(16)
    rejected = server.submit_request("one more").result()
    assert (rejected.status_code, rejected.headers["Retry-After"], list(rejected.json)) == (
        429,
        "1",
        ["error"],
    )
    server.release.set()
    assert [future.result().json["translatedText"] for future in futures] == texts
    assert len(server.translator.engine.batches) <= 2 + 4
    assert server.submit_request("one more").result().status_code == 200


def test_long_requests_run_round_robin_and_do_not_block_short_ones(server):
    first, second = (
        " ".join(f"The {word} dog sees {index} cats." for index in range(100)) for word in ("slow", "old")
    )
    futures = [server.submit_blocking_request(first), server.submit_request(second)]
    server.wait_until_in_flight(2, "long")
    assert server.submit_request("A cow.").result(30).json == {"translatedText": "A cow."}
    assert server.submit_request(second).result().headers["Retry-After"] == "10"
    server.release.set()
    assert [future.result().json["translatedText"] for future in futures] == [first, second]
    assert any("old" in "".join(batch) for batch in server.translator.engine.batches[:8])


def test_detection_counts_against_the_limit_of_its_size(server):
    for _ in range(2):
        server.submit_request(["slow"] * 17)
    server.wait_until_in_flight(2, "long")
    client = server.app.test_client()
    assert client.post("/detect", json={"q": ["The dog."] * 17}).status_code == 429
    assert client.post("/detect", json={"q": ["The dog."] * 16}).status_code == 200


def test_internal_error_is_logged_without_the_text_and_the_server_recovers(server, caplog):
    response = server.submit_request("my " + "secret").result()
    assert (response.status_code, list(response.json)) == (500, ["error"])
    assert f"id={response.headers['X-Request-ID']} RuntimeError" in caplog.text
    assert "my secret" not in caplog.text + response.text
    assert server.submit_request("A cow.").result().status_code == 200
