"""The real server on loopback: with LibreTranslate's client, with a fuzzer, in a browser, and at shutdown."""

import concurrent.futures
import contextlib
import hashlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import urllib.error

import pytest
import requests
from libretranslatepy import LibreTranslateAPI
from playwright.sync_api import expect, sync_playwright

import torchnmt
from jaxnmt.data.demo_grammar import generate_demo_splits
from nmtcore.text.checks import WARNING_MESSAGES
from tests.support.processes import run_python, wait_until

ENGLISH, GERMAN = "The dog sees the cat.", "Der Hund sieht die Katze."
API_KEY = "k3y"


@contextlib.contextmanager
def run_server(*arguments, **environment):
    """Yield the process and the URL of `torchnmt serve` on a free port."""
    command = [sys.executable, "-c", "from torchnmt.cli import main; main()", "serve", "--port", "0"]
    with subprocess.Popen(
        [*command, *arguments], stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as server:
        try:
            yield server, next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
        finally:
            server.kill()


@pytest.fixture(scope="module")
def url(demo_export):
    with run_server(demo_export) as (_, address):
        yield address


@pytest.fixture(scope="module")
def authenticated_server(demo_export):
    with run_server(demo_export, TORCHNMT_API_KEYS=f"other, {API_KEY}") as server_and_address:
        yield server_and_address


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


def test_concurrent_http_results_match_the_python_api(url, demo_export):
    sources = [source for source, _ in generate_demo_splits()["test"][:48]]
    assert url.startswith("http://127.0.0.1:")
    health = requests.get(f"{url}/health", timeout=30)
    assert (health.json(), health.headers["Server"]) == ({"status": "ok"}, "waitress")
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda q: requests.post(f"{url}/translate", json={"q": q}, timeout=30), sources)
        actual = [response.json()["translatedText"] for response in responses]
    assert actual == [result.text for result in torchnmt.load(demo_export).translate(sources)]


def test_libretranslatepy_client_is_compatible(authenticated_server):
    client = LibreTranslateAPI(authenticated_server[1], API_KEY)
    assert client.translate(ENGLISH, "en", "de") == client.translate(ENGLISH, "auto", "de") == GERMAN
    assert [detection["language"] for text in (ENGLISH, GERMAN) for detection in client.detect(text)] == [
        "en",
        "de",
    ]
    assert client.languages() == [
        {"code": "en", "name": "English", "targets": ["de"]},
        {"code": "de", "name": "German", "targets": []},
    ]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        LibreTranslateAPI(authenticated_server[1]).translate(ENGLISH, "en", "de")


def test_fuzzed_responses_conform_to_the_openapi_document(url, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    options = [
        "--checks",
        checks,
        "--phases",
        "examples,coverage,fuzzing",
        "--max-examples",
        "40",
        "--seed",
        "1",
    ]
    process = subprocess.run(
        [*command, f"{url}/openapi.json", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_page_works_by_keyboard_in_a_narrow_viewport_and_escapes_html(browser, url):
    page = browser.new_page(viewport={"width": 360, "height": 700})
    requested_urls, console_messages = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.on("pageerror", console_messages.append)
    page.goto(url)
    expect(page.get_by_label("To", exact=False).locator("option")).to_have_text(["German"])
    page.keyboard.type(ENGLISH)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_have_text(GERMAN)
    expect(page.get_by_role("listitem")).to_have_count(3)
    expect(page.get_by_role("rowheader")).to_have_text(["Der", "Hund", "sieht", "die", "Katze", "."])
    focused_tags = []
    for _ in range(4):
        page.keyboard.press("Tab")
        focused_tags.append(page.evaluate("document.activeElement.tagName"))
    assert focused_tags == ["SELECT", "DIV", "BUTTON", "DIV"]

    script_markup = '<script>document.title="run"</script> <img src=x onerror="document.title=1">'
    page.get_by_role("textbox").fill(f"{ENGLISH} {script_markup} " + "dog " * 40)
    expect(page.get_by_role("status")).to_contain_text("<script>")
    page.get_by_label("Sentence").select_option(index=1)
    expect(page.get_by_role("columnheader").first).to_contain_text("<script>")
    assert (page.title(), page.locator("main script, main img").count()) == ("Translate", 0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert all(address.startswith(url) for address in requested_urls)
    assert console_messages == []

    page.set_viewport_size({"width": 1280, "height": 720})
    form_width, pane_width = (
        page.locator(selector).first.bounding_box()["width"] for selector in ("form", ".pane")
    )
    assert 0.45 < pane_width / form_width < 0.5


def test_the_page_explains_each_warning(browser, url):
    page = browser.new_page()
    page.goto(url)
    page.get_by_label("From").select_option("auto")
    page.get_by_role("textbox").fill(GERMAN)
    expect(page.get_by_role("alert")).to_have_text(
        "Detected German. Some or all of the text was not translated."
    )

    detected = {"language": "fr", "confidence": 99}  # as from a model whose source is `mul`
    response = {"translatedText": GERMAN, "detectedLanguage": detected, "warnings": list(WARNING_MESSAGES)}
    page.route("**/translate", lambda route: route.fulfill(json=response))
    page.get_by_role("button", name="Translate").click()
    expect(page.get_by_role("alert")).to_contain_text("Detected French.")
    message = page.get_by_role("alert").inner_text()
    assert message.count(".") == 1 + len(WARNING_MESSAGES)
    assert not any(code in message for code in WARNING_MESSAGES)


def test_page_prompts_for_a_required_api_key(browser, authenticated_server):
    page = browser.new_page()
    page.goto(authenticated_server[1])
    page.get_by_role("textbox").fill(ENGLISH)
    page.get_by_label("API key").fill(API_KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(GERMAN)


def test_app_used_before_a_fork_works_in_the_child(demo_export):
    program = f"""
import os, signal, sys, torchnmt
from torchnmt.serve.app import create_app
client = create_app([torchnmt.load(sys.argv[1], "cpu")]).test_client()
def print_translation():
    print(client.post("/translate", json={{"q": "{ENGLISH}"}}).json["translatedText"], flush=True)
print_translation()
if os.fork() == 0:
    signal.alarm(30)
    print_translation()
    os._exit(0)
os.wait()
"""
    assert run_python("-c", program, demo_export).splitlines() == [GERMAN, GERMAN]


def test_sigterm_drains_in_flight_requests_and_logs_no_text(authenticated_server):
    """This terminates `authenticated_server`, so it must be the last test that uses it."""
    server, address = authenticated_server
    sources = [source for source, _ in generate_demo_splits()["train"][:1500]]
    with requests.Session() as idle_session, concurrent.futures.ThreadPoolExecutor() as pool:
        idle_session.headers["Authorization"] = f"Bearer {API_KEY}"
        assert (
            idle_session.post(f"{address}/translate", json={"q": ENGLISH, "target": "dog"}).status_code == 400
        )
        future = pool.submit(
            requests.post, f"{address}/translate", json={"q": sources, "api_key": API_KEY, "beam": 8}
        )
        wait_until(lambda: 'lane="long"} 1' in idle_session.get(f"{address}/metrics").text, timeout=30)
        server.terminate()
        assert len(future.result(60).json()["translatedText"]) == len(sources)
        assert server.wait(30) == 0
    log = server.stderr.read()
    messages = [line for line in log.splitlines() if " route=" not in line]
    assert messages == ["Stopping once the requests in flight are answered"]
    assert f"direction=en:de characters={sum(map(len, sources))}\n" in log
    assert not any(secret in log for secret in (API_KEY, "dog"))


def test_sighup_reloads_under_load_and_an_unread_stderr_blocks_nothing(demo_export, demo_model, tmp_path):
    model, key_file, glossary = tmp_path / "current", tmp_path / "keys.txt", tmp_path / "terms.csv"
    model.symlink_to(demo_export)
    key_file.write_text("shared\nold\n")
    glossary.write_text("en,de\ndog,Dackel\n")
    with (
        run_server(model, "--api-keys", key_file, "--glossary", glossary) as (server, address),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        finished = threading.Event()

        def translate(text, key="shared"):
            return requests.post(f"{address}/translate", json={"q": text, "api_key": key}, timeout=30)

        def translate_until_finished():
            translations = set()
            while not finished.is_set():
                translations.add(translate(ENGLISH.replace("dog", "cat")).json()["translatedText"])
            return translations

        def get_checksum():
            return requests.get(f"{address}/models?api_key=shared", timeout=30).json()[0]["sha256"]

        assert get_checksum() == hashlib.sha256(demo_export.read_bytes()).hexdigest()
        client = pool.submit(translate_until_finished)
        try:
            model.unlink()
            key_file.write_text("shared\nnew\n")
            glossary.write_text("en,de\ndog,Pudel\n")
            server.send_signal(signal.SIGHUP)
            assert str(model) in next(line for line in server.stderr if line.startswith("Reload failed"))
            assert translate("dog", "old").json() == {"translatedText": "Dackel"}

            with requests.Session() as session:  # These log lines overflow the pipe's 64 KiB.
                for _ in range(350):
                    session.get(f"{address}/health", headers={"X-Request-ID": "a" * 128}, timeout=30)
            model.symlink_to(demo_model)
            server.send_signal(signal.SIGHUP)
            expected = hashlib.sha256((demo_model / "model.safetensors").read_bytes()).hexdigest()
            wait_until(lambda: get_checksum() == expected, timeout=30)
            assert translate("dog", "new").json() == {"translatedText": "Pudel"}
            assert translate("dog", "old").status_code == 403
        finally:
            finished.set()
        assert len(client.result()) == 1
        server.terminate()
        assert server.wait(30) == 0


def test_partly_received_request_gets_503_after_sigterm(demo_export):
    with run_server(demo_export) as (server, address):
        body = json.dumps({"q": ENGLISH}).encode()
        client = http.client.HTTPConnection(address.split("/")[-1])
        client.request("POST", "/translate", body[:5], {"Content-Length": str(len(body))})
        assert requests.get(f"{address}/health").ok  # By now the server has read the first bytes.
        server.terminate()
        assert any(line.startswith("Stopping") for line in server.stderr)
        client.send(body[5:])
        response = client.getresponse()
        assert (response.status, response.getheader("Retry-After")) == (503, "1")
        assert server.wait(30) == 0


def test_a_disconnect_cancels_the_request_and_a_second_signal_exits(demo_export):
    sources = [source for source, _ in generate_demo_splits()["train"][:2000]]
    body = json.dumps({"q": sources, "beam": 16, "stop": "exact", "length_penalty": 5})
    with run_server(demo_export) as (server, address):

        def send_long_request():
            connection = http.client.HTTPConnection(address.removeprefix("http://"))
            connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
            wait_until(lambda: 'lane="long"} 1' in requests.get(f"{address}/metrics").text, timeout=30)
            return connection

        send_long_request().close()
        assert "status=499" in next(line for line in server.stderr if "route=/translate" in line)
        with contextlib.closing(send_long_request()):
            server.terminate()
            next(line for line in server.stderr if line.startswith("Stopping"))
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == -signal.SIGINT
