"""Request handling without Flask: from a validated request to its JSON response."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

from nmtcore.errors import UserError
from nmtcore.inference.budget import Budget
from nmtcore.inference.search_options import SearchOptions
from nmtcore.inference.translator import InvalidTextError
from nmtcore.languages import Direction
from nmtcore.text.document import Translation
from nmtcore.text.glossary import Glossary
from nmtcore.text.html_reading import Passage, read_html
from torchnmt.serve.admission import RequestLimiter, RequestRunner
from torchnmt.serve.deployment import Deployment
from torchnmt.serve.metrics import Metrics
from torchnmt.serve.request_log import RequestRecord
from torchnmt.serve.routing import Router
from torchnmt.serve.schema import (
    MAX_ALIGNED_CHARACTERS,
    MAX_CHARACTERS,
    TRANSLATION_LIMITS,
    DetectRequest,
    SearchFields,
    TranslateRequest,
)

# A request within both limits is short; any other is long.
MAX_SHORT_CHARACTERS = 1000
MAX_SHORT_TEXTS = 16
_SEARCH_FIELDS = frozenset(SearchFields.model_fields)
_BEAM_OPTIONS = {"beam", "prune", "stop"}
_SAMPLING_OPTIONS = {"temperature", "top_k", "top_p"}


def get_max_long_requests(queue: int) -> int:
    return -(-queue // 8)


def _check_character_count(character_count: int, limit: int) -> None:
    if character_count > limit:
        raise UserError(f"q has {character_count:,} characters and the limit is {limit:,}; send it in parts")


def _find_conflicting_flags(requested: Mapping[str, Any], alternative_count: int) -> set[str]:
    """The server's flags that conflict with the `requested` search options."""
    if requested.get("temperature"):
        return _BEAM_OPTIONS
    conflicts = {"prune"} if alternative_count or requested.get("stop") == "exact" else set()
    filters_samples = requested.get("top_k") or requested.get("top_p", 1) < 1
    sets_beam_option = any(requested.get(name) is not None for name in _BEAM_OPTIONS)
    if "temperature" in requested or (sets_beam_option and not filters_samples):
        return conflicts | _SAMPLING_OPTIONS
    return conflicts


def _resolve_search_options(
    default_options: Mapping[str, Any], requested_items: frozenset[tuple[str, Any]], alternative_count: int
) -> dict[str, Any]:
    requested = dict(requested_items)
    overridden = _find_conflicting_flags(requested, alternative_count)
    options = {name: value for name, value in default_options.items() if name not in overridden} | requested
    if alternative_count and options.get("beam") and not options.get("temperature"):
        options["beam"] = max(options["beam"], alternative_count + 1)
    return SearchOptions.parse(options | {"n_best": alternative_count + 1}).model_dump()


def _extract_prose(text: str, format: str, index: int) -> str:
    """The part of `text` that would be translated. Style sheets and code would be detected as English."""
    if format != "html":
        return text
    try:
        return "\n".join(part.text for part in read_html(text) if isinstance(part, Passage))
    except UserError as error:
        raise InvalidTextError(index, str(error)) from None


class Service:
    """Short and long requests have separate limits, so that neither kind excludes the other.

    Attributes:
        deployment: What new requests use. Assigning it is an atomic swap.
    """

    def __init__(
        self, deployment: Deployment, metrics: Metrics, queue: int, default_options: Mapping[str, Any]
    ) -> None:
        SearchOptions.parse(default_options)  # Fail at startup if they are invalid.
        self.deployment = deployment
        self.metrics = metrics
        self._resolve_search_options = functools.lru_cache(256)(
            functools.partial(_resolve_search_options, default_options)
        )
        self._short_limiter = RequestLimiter(queue, retry_after=1)
        self._long_limiter = RequestLimiter(get_max_long_requests(queue), retry_after=10)
        metrics.requests_in_flight.labels("short").set_function(lambda: self._short_limiter.request_count)
        metrics.requests_in_flight.labels("long").set_function(lambda: self._long_limiter.request_count)

    def _select_limiter(self, text_count: int, character_count: int) -> RequestLimiter:
        is_short = character_count <= MAX_SHORT_CHARACTERS and text_count <= MAX_SHORT_TEXTS
        return self._short_limiter if is_short else self._long_limiter

    def detect(self, request: DetectRequest, router: Router, record: RequestRecord) -> list[dict[str, Any]]:
        texts = request.q if isinstance(request.q, list) else [request.q]
        record.character_count = character_count = sum(map(len, texts))
        limiter = self._short_limiter  # Only a sample of a single text is read, whatever its length.
        if isinstance(request.q, list):
            _check_character_count(character_count, MAX_CHARACTERS)
            limiter = self._select_limiter(len(texts), character_count)
        with limiter.admit_request():
            return [detection._asdict() for detection in router.detect_languages(texts)]

    def translate(
        self,
        request: TranslateRequest,
        router: Router,
        record: RequestRecord,
        is_disconnected: Callable[[], bool] | None,
    ) -> dict[str, Any]:
        """Raises CancelledError soon after `is_disconnected` returns True."""
        texts = request.q if isinstance(request.q, list) else [request.q]
        record.character_count = character_count = sum(map(len, texts))
        _check_character_count(
            character_count, MAX_ALIGNED_CHARACTERS if request.alignment else MAX_CHARACTERS
        )
        directions = router.resolve_directions(request.source, request.target)
        if len(directions) == 1:
            record.directions = directions
        requested_options = frozenset(
            (name, getattr(request, name)) for name in request.model_fields_set & _SEARCH_FIELDS
        )
        options = self._resolve_search_options(requested_options, request.alternatives)
        is_auto_source = "source" in request.model_fields_set and request.source.lower() == "auto"
        limiter = self._select_limiter(len(texts), character_count)
        budget = Budget(TRANSLATION_LIMITS, options["n_best"])
        results = [Translation(text, 0.0) for text in texts]
        detections = []
        with limiter.admit_request():
            request_glossary = Glossary(request.glossary.items())
            indices_by_direction = collections.defaultdict[Direction, list[int]](list)
            for index, text in enumerate(texts):
                direction = directions[0]
                if is_auto_source or len(directions) > 1:
                    prose = _extract_prose(text, request.format, index)
                    direction, detection = router.select_direction(prose, directions)
                    detections.append(detection._asdict())
                    if direction.source == direction.target:  # No model replaces this result.
                        results[index] = Translation(text, 0.0, warnings=["untranslated"])
                indices_by_direction[direction].append(index)
            record.directions = list(indices_by_direction)
            for direction, indices in indices_by_direction.items():
                if not (route := router.find_route(direction)):
                    continue  # These texts are already in the target language.
                route_texts = [texts[index] for index in indices]
                glossary = (
                    request_glossary
                    if request.format == "raw"
                    else request_glossary.merge_over(route.glossary)
                )
                try:
                    translations = route.translator.translate(
                        route_texts,
                        format=request.format,
                        glossary=glossary,
                        align=request.alignment,
                        runner=RequestRunner(is_disconnected, self.metrics.batch_size.observe),
                        budget=budget,
                        **options,
                    )
                except InvalidTextError as error:
                    raise InvalidTextError(indices[error.index], error.reason) from None
                for index, translation in zip(indices, translations, strict=True):
                    results[index] = translation
                self.metrics.source_characters.labels(*route.model_direction).inc(sum(map(len, route_texts)))
        response = _build_response(request, results) | (
            {"detectedLanguage": detections} if detections else {}
        )
        return response if isinstance(request.q, list) else {key: value[0] for key, value in response.items()}


def _score_distinct_alternatives(result: Translation) -> dict[str, float]:
    """Scores by text, deduplicated because different token sequences can decode to the same text."""
    scores: dict[str, float] = {}
    for alternative in result.alternatives:
        if alternative.text != result.text:
            scores.setdefault(alternative.text, alternative.score)
    return scores


def _build_response(request: TranslateRequest, results: list[Translation]) -> dict[str, list[Any]]:
    """Each field is a list with one entry for each of `results`."""
    response: dict[str, list[Any]] = {"translatedText": [result.text for result in results]}
    if any(result.truncated for result in results):
        response["truncated"] = [result.truncated for result in results]
    if any(result.warnings for result in results):
        response["warnings"] = [result.warnings for result in results]
    if request.scores:
        response["score"] = [result.score for result in results]
    if request.alternatives:
        alternative_scores = [_score_distinct_alternatives(result) for result in results]
        response["alternatives"] = [list(scores) for scores in alternative_scores]
        if request.scores:
            response["alternativeScores"] = [list(scores.values()) for scores in alternative_scores]
    if request.alignment:
        response["alignment"] = [
            [
                {
                    "source": alignment.source_words,
                    "target": alignment.target_words,
                    "weights": [[round(weight, 3) for weight in row] for row in alignment.weights],
                    "links": alignment.links,
                }
                for alignment in result.alignment
            ]
            for result in results
        ]
    return response
