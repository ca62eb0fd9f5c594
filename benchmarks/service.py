"""Load-test the HTTP server on loopback, with t5-small in int8 and the sentences of newstest2014.

    python -m benchmarks.service [throughput] [ctranslate2] [latency] [interference] [overload]

The clients share the server's cores. Run all but `overload` on an idle machine.
"""

import collections
import concurrent.futures
import contextlib
import http.client
import itertools
import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import waitress

import torchnmt
from benchmarks.serving import (
    CORE_COUNT,
    OUTPUT_DIRECTORY,
    PEER_PYTHON,
    T5_NAME,
    count_words,
    export_model,
)
from benchmarks.support.corpora import read_newstest
from benchmarks.whole_path import BIN_DIRECTORY, run_command
from nmtcore.inference.translator import Translator
from torchnmt.serve import DEFAULT_QUEUE_SIZE
from torchnmt.serve.app import create_app

CLIENT_COUNT = 32
SENTENCE_COUNT = 600
ROUND_COUNT = 2
OVERLOAD_MINUTES = 10
MAX_IDLE_SECONDS = 30  # The server closes idle connections, so a client reconnects after this long.


class Response(NamedTuple):
    status: int
    translation: str | None
    seconds: float


class Server:
    """A handle to a running server. Each calling thread keeps one persistent connection to it."""

    def __init__(self, port: int, pid: int) -> None:
        self._port = port
        self._pid = pid
        self._thread_local = threading.local()
        self.url = f"http://127.0.0.1:{port}"

    def request_translation(self, text: str | list[str], **fields: object) -> Response:
        state = self._thread_local
        if not hasattr(state, "last_use_time") or time.monotonic() - state.last_use_time > MAX_IDLE_SECONDS:
            state.connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        start_time = time.perf_counter()
        body = json.dumps({"q": text, **fields}).encode()
        state.connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
        response = state.connection.getresponse()
        translation = json.load(response).get("translatedText")
        state.last_use_time = time.monotonic()
        return Response(response.status, translation, time.perf_counter() - start_time)

    def run_closed_loop(
        self, sources: list[str], client_count: int = CLIENT_COUNT
    ) -> tuple[float, list[float]]:
        """Return words per second and the latencies, when each client has one request in flight."""
        with concurrent.futures.ThreadPoolExecutor(client_count) as clients:
            start_time = time.perf_counter()
            statuses, _, latencies = zip(*clients.map(self.request_translation, sources), strict=True)
            assert set(statuses) == {200}
            return count_words(sources) / (time.perf_counter() - start_time), list(latencies)

    @contextlib.contextmanager
    def keep_busy(self, fields: dict[str, object], connection_count: int) -> Iterator[None]:
        """Repeat a request on each connection. On exit, disconnect without waiting for the replies."""
        connections = [http.client.HTTPConnection("127.0.0.1", self._port) for _ in range(connection_count)]
        body = json.dumps(fields, ensure_ascii=False).encode()

        def repeat_request(connection: http.client.HTTPConnection) -> None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                while True:
                    connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
                    response = connection.getresponse()
                    content = response.read()
                    assert response.status == 200, content

        with concurrent.futures.ThreadPoolExecutor(connection_count) as pool:
            for connection in connections:
                connection.connect()
                connection.auto_open = 0
            sockets = [connection.sock for connection in connections]
            futures = [pool.submit(repeat_request, connection) for connection in connections]
            try:
                yield
            finally:
                for client_socket in sockets:
                    client_socket.shutdown(socket.SHUT_RDWR)
        for future in futures:
            future.result()

    def wait_until_idle(self) -> float:
        """Return the seconds until the server uses under a fifth of a core."""
        start_time, ticks = time.perf_counter(), -100
        while True:
            previous_ticks = ticks
            ticks = sum(map(int, Path(f"/proc/{self._pid}/stat").read_text().split()[13:15]))
            if ticks - previous_ticks < 2:
                return time.perf_counter() - start_time - 0.1
            time.sleep(0.1)

    def read_rss_mib(self) -> int:
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) // 1024


@contextlib.contextmanager
def start_server(*command: object) -> Iterator[Server]:
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            address_line = next(line for line in process.stderr if line.startswith("Serving on"))
            threading.Thread(
                target=collections.deque, args=(process.stderr, 0), daemon=True
            ).start()  # its log
            yield Server(int(address_line.rpartition(":")[2]), process.pid)
        finally:
            process.kill()


def format_percentiles(seconds: list[float]) -> str:
    return "p50 {:,.0f} ms, p99 {:,.0f} ms".format(*1000 * np.percentile(seconds, [50, 99]))


def time_python_call(translator: Translator, sources: list[str]) -> float:
    start_time = time.perf_counter()
    translator.translate(sources)
    return time.perf_counter() - start_time


def measure_throughput(server: Server, translator: Translator, sources: list[str]) -> None:
    """Compare concurrent clients with one offline Python call."""
    warmup_sources, timed_sources = sources[-2 * CLIENT_COUNT :], sources[:SENTENCE_COUNT]
    server.run_closed_loop(warmup_sources)
    translator.translate(warmup_sources)
    for _ in range(ROUND_COUNT):
        offline_throughput = count_words(timed_sources) / time_python_call(translator, timed_sources)
        throughput, latencies = server.run_closed_loop(timed_sources)
        print(
            f"{CLIENT_COUNT} clients: {throughput:,.0f} words/s, {throughput / offline_throughput:.0%} "
            f"of {offline_throughput:,.0f} offline; {format_percentiles(latencies)}"
        )


def compare_with_ctranslate2(server: Server, translator: Translator, sources: list[str]) -> None:
    job = {
        "directory": OUTPUT_DIRECTORY / "t5",
        "path": OUTPUT_DIRECTORY / "t5-ctranslate2",
        "beam": 4,
        "workers": CORE_COUNT,
        "threads": 1,
    }
    clients_per_core = CLIENT_COUNT // CORE_COUNT
    for max_requests, batch_size, sentence_count in (
        (1, 1, SENTENCE_COUNT // 6),
        (clients_per_core, clients_per_core, SENTENCE_COUNT // 2),
        (clients_per_core, clients_per_core // 2, SENTENCE_COUNT // 2),
    ):
        settings = json.dumps(job | {"max_requests": max_requests, "batch_size": batch_size}, default=str)
        with start_server(PEER_PYTHON, "-m", "benchmarks.support.peer_server", settings) as peer_server:
            peer_server.run_closed_loop(sources[-4:])  # Warm-up.
            peer_throughput, latencies = peer_server.run_closed_loop(sources[:sentence_count])
        throughput, _ = server.run_closed_loop(sources[:sentence_count])
        print(
            f"CTranslate2, {max_requests} requests in batches of {batch_size}, {sentence_count} sentences: "
            f"{peer_throughput:,.0f} words/s; {format_percentiles(latencies)}; "
            f"torchnmt {throughput:,.0f}, {throughput / peer_throughput:.2f}×"
        )


def measure_latency(server: Server, translator: Translator, sources: list[str]) -> None:
    """Measure the overhead of a single request over a Python call."""
    # Speed varies between processes by more than the HTTP overhead, so serve `translator` in this process.
    listener = waitress.create_server(create_app([translator]), host="127.0.0.1", port=0)
    threading.Thread(target=listener.run, daemon=True).start()
    in_process_server = Server(int(listener.effective_port), os.getpid())

    for name, texts in (("sentence", sources[:60]), ("phrase", ["Thank you."] * 100)):
        python_latencies, http_latencies = [], []
        for index, text in enumerate(texts):
            is_python_first = index % 2 == 1  # Alternate, so that cache effects cancel.
            if is_python_first:
                python_latencies.append(time_python_call(translator, [text]))
            http_latencies.append(in_process_server.request_translation(text).seconds)
            if not is_python_first:
                python_latencies.append(time_python_call(translator, [text]))
        overheads_ms = 1000 * np.subtract(http_latencies, python_latencies)
        lower, median, upper = np.percentile(overheads_ms, [25, 50, 75])
        print(
            f"a single {name}: {format_percentiles(http_latencies)}; "
            f"{median:+.1f} ms (quartiles {lower:+.1f} and {upper:+.1f}) over the Python call"
        )


def measure_interference(server: Server, translator: Translator, sources: list[str]) -> None:
    """Time single sentences alone and beside costly requests, and the cancellation of those requests."""
    rng = random.Random(0)
    chinese = "".join(chr(rng.randrange(0x4E00, 0x9FA5)) + " " for _ in range(1000))
    slow_search = {"beam": 16, "stop": "exact", "length_penalty": 2}
    html = "".join(f"<p><b>Note:</b> {source}</p>" for source in sources[:1200])
    document = "\n".join(sources)[:200_000]
    costly_requests = {
        "a document": ({"q": document}, 1),
        "eight documents": ({"q": document}, 8),
        "HTML with 15 alternatives": ({"q": html[:20_000], "format": "html", "alternatives": 15}, 1),
        "two raw texts, exact beam 16": ({"q": chinese[:1000], "format": "raw", **slow_search}, 2),
        "a sentence, exact beam 16": ({"q": "Thank you.", **slow_search}, 1),
        "five sentences": ({"q": sources[100:105]}, 1),
        "80,000 punctuation marks": ({"q": "".join(rng.choices(".!?,;:()\"'", k=80_000))}, 1),
    }

    def measure_latencies() -> list[float]:
        return [server.request_translation(source).seconds for source in sources[:40]]

    for name, (fields, connection_count) in costly_requests.items():
        latencies_alone = measure_latencies()
        with server.keep_busy(fields, connection_count):
            ratios = np.divide(measure_latencies(), latencies_alone)
        print(
            f"beside {name}: median {np.median(ratios):.1f}× and at most {ratios.max():.1f}× the time alone; "
            f"idle {server.wait_until_idle():.1f} s after the disconnect; {server.read_rss_mib()} MiB"
        )


def measure_overload(server: Server, translator: Translator, sources: list[str]) -> None:
    """Open-loop load: send requests at twice the server's capacity, without waiting for responses."""
    sources = sources[:SENTENCE_COUNT]
    expected_texts = [result.text for result in translator.translate(sources)]
    # A full queue gives the largest batches, so its throughput is the server's capacity.
    max_throughput, _ = server.run_closed_loop(sources, DEFAULT_QUEUE_SIZE)
    requests_per_second = 2 * max_throughput * len(sources) / count_words(sources)
    futures = []
    rss_by_minute: list[int] = []
    start_time = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(200) as pool:
        for index in itertools.count():
            offset_seconds = index / requests_per_second
            if offset_seconds >= 60 * OVERLOAD_MINUTES:
                break
            time.sleep(max(0, start_time + offset_seconds - time.monotonic()))
            futures.append(pool.submit(server.request_translation, sources[index % len(sources)]))
            if offset_seconds > 60 * len(rss_by_minute) + 59:
                rss_by_minute.append(server.read_rss_mib())
    responses = [future.result() for future in futures]  # Raises if a request got no response.
    mismatch_count = sum(
        response.status == 200 and response.translation != expected_text
        for response, expected_text in zip(responses, itertools.cycle(expected_texts))
    )
    status_counts = collections.Counter(response.status for response in responses)
    print(f"{len(responses):,} requests at {requests_per_second:.0f} per second: {dict(status_counts)}")
    print(f"that is {len(responses) / status_counts[200]:.2f} times the successful requests")
    print(f"{mismatch_count} differ from the Python call; MiB by minute: {rss_by_minute}")
    for status in (200, 429):
        latencies = [response.seconds for response in responses if response.status == status]
        print(f"{status}: {format_percentiles(latencies)}")


SCENARIOS = {
    "throughput": measure_throughput,
    "ctranslate2": compare_with_ctranslate2,
    "latency": measure_latency,
    "interference": measure_interference,
    "overload": measure_overload,
}


def main(scenarios: list[str]) -> None:
    model_directory = OUTPUT_DIRECTORY / "t5"
    if not model_directory.exists():
        run_command("jaxnmt", "import", T5_NAME, "--out", model_directory)
    export_path = export_model(model_directory, "t5-int8", "--int8")
    sources = [source for source, _ in read_newstest(2014)]
    with start_server(BIN_DIRECTORY / "torchnmt", "serve", export_path, "--port", 0) as server:
        for scenario in scenarios:
            SCENARIOS[scenario](server, torchnmt.load(export_path), sources)
            sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1:] or list(SCENARIOS))
