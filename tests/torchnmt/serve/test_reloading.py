"""Reloading, and the checksums by which `GET /models` identifies what is loaded."""

import concurrent.futures
import hashlib
import threading
import weakref

import pytest

from nmtcore.errors import UserError
from nmtcore.inference.translator import Translator
from nmtcore.languages import Direction
from nmtcore.model.origin import ModelOrigin, load_with_origin
from tests.support.copy_translator import CopyEngine, create_copy_translator
from tests.support.processes import wait_until
from torchnmt.serve.app import build_app, create_app
from torchnmt.serve.deployment import Deployment
from torchnmt.serve.metrics import Metrics
from torchnmt.serve.reloading import Reloader
from torchnmt.serve.service import Service


def test_a_request_in_flight_finishes_on_the_old_model_which_is_then_released():
    service = Service(Deployment([create_copy_translator()], (), ()), Metrics(), 8, {})
    app = build_app(service, (), None)
    get_old_engine = weakref.ref(service.deployment.router.routes["en", "de"].translator.engine)
    started, release = threading.Event(), threading.Event()

    def blocking_search(*arguments):
        started.set()
        assert release.wait(30)
        return CopyEngine.search(get_old_engine(), *arguments)

    get_old_engine().search = blocking_search

    def translate():
        return app.test_client().post("/translate", json={"q": "dog cat"}).json["translatedText"]

    reloader = Reloader(lambda: Deployment([create_copy_translator(reverse=True)], (), ()))
    reloader.start(service)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            old_deployment_id = id(service.deployment)
            in_flight = pool.submit(translate)
            assert started.wait(30)
            reloader.request_reload()
            wait_until(lambda: id(service.deployment) != old_deployment_id, timeout=30)
            assert translate() == "cat dog"
            release.set()
            assert in_flight.result(30) == "dog cat"
            wait_until(lambda: get_old_engine() is None, timeout=30)
        finally:
            release.set()
            reloader.stop()
    assert 'count{path="/translate",status="200"} 2.0' in app.test_client().get("/metrics").text


def test_models_lists_each_origin_and_needs_the_api_key():
    base = create_copy_translator()
    metadata = base.metadata.model_copy(update={"directions": (Direction("en", "fr"), Direction("es", "fr"))})
    loaded = Translator(base.engine, metadata, base.tokenizer, ModelOrigin("fr.pt", "abc"))
    client = create_app([loaded.for_languages("es"), base], api_keys=["k3y"]).test_client()
    assert client.get("/models").status_code == 403
    assert client.get("/models?api_key=k3y").json == [
        {"name": "fr.pt", "sha256": "abc", "directions": [{"source": "es", "target": "fr"}]},
        {"name": None, "sha256": None, "directions": [{"source": "en", "target": "de"}]},
    ]
    assert "/models" in client.get("/openapi.json").json["paths"]


def test_a_file_that_changes_during_loading_is_loaded_again_or_rejected(tmp_path):
    path = tmp_path / "model.pt"

    def load_and_append(max_size):
        content = path.read_bytes()
        if len(content) < max_size:
            path.write_bytes(content + b"x")
        return content

    path.write_bytes(b"x")
    expected = b"xx", ModelOrigin("model.pt", hashlib.sha256(b"xx").hexdigest())
    assert load_with_origin(path, lambda: load_and_append(2)) == expected
    with pytest.raises(UserError, match="changed while it was loaded"):
        load_with_origin(path, lambda: load_and_append(100))
