"""Serve CTranslate2 with Flask and waitress, in .venv-peers. The argument is a JSON job, as in `timed_run`.

If the job's `max_requests` is above 1, up to that many queued requests are batched together. CTranslate2 has
no such dynamic batching.
"""

import concurrent.futures
import json
import logging
import queue
import sys
import threading
import time

import flask
import waitress

from benchmarks.support import peer_ctranslate2

BATCH_TIMEOUT_SECONDS = 0.02  # Lets the clients of the previous batch send their next requests.

job = json.loads(sys.argv[1])
translate = peer_ctranslate2.load_translator(job)
request_queue = queue.SimpleQueue[tuple[str, concurrent.futures.Future[str]]]()
batch_lock = threading.Lock()  # One worker at a time collects a batch.
app = flask.Flask(__name__)


def run_worker() -> None:
    while True:
        with batch_lock:
            batch = [request_queue.get()]
            time.sleep(BATCH_TIMEOUT_SECONDS)
            while len(batch) < job["max_requests"] and not request_queue.empty():
                batch.append(request_queue.get())
        translations = translate([source for source, _ in batch])
        for (_, future), translation in zip(batch, translations, strict=True):
            future.set_result(translation)


@app.post("/translate")
def handle_translate() -> dict[str, str]:
    source = flask.request.json["q"]
    if job["max_requests"] == 1:
        return {"translatedText": translate([source])[0]}
    future = concurrent.futures.Future[str]()
    request_queue.put((source, future))
    return {"translatedText": future.result()}


for _ in range(job["workers"]):
    threading.Thread(target=run_worker, daemon=True).start()
logging.getLogger("waitress.queue").setLevel(logging.ERROR)
server = waitress.create_server(app, host="127.0.0.1", port=0, threads=80)
print(f"Serving on http://127.0.0.1:{server.effective_port}", file=sys.stderr, flush=True)
server.run()
