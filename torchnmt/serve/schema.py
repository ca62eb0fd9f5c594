"""Request and response schemas, which validate requests and generate the OpenAPI document."""

import importlib.metadata
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field
from pydantic.json_schema import models_json_schema

from nmtcore.errors import UserError
from nmtcore.inference.budget import Limits
from nmtcore.inference.search_options import SearchOptions
from nmtcore.settings import Settings
from nmtcore.text.checks import WARNING_MESSAGES
from nmtcore.text.glossary import MAX_TERM_LENGTH

# Limits for one request.
MAX_REQUEST_BYTES = 1 << 21
MAX_CHARACTERS = 200_000
MAX_ALIGNED_CHARACTERS = 20_000  # with `alignment`
MAX_TEXTS = 2000
MAX_TERMS = 5000
MAX_BEAM = 16
MAX_RESPONSE_BYTES = 1 << 25
TRANSLATION_LIMITS = Limits(
    total_sentences=100_000,
    total_characters=4_000_000,
    total_tokens=2_000_000,
    tag_weights=16_000_000,
    alignment_weights=2_000_000,
    raw_aligned_tokens=256,
)
FORM_MEDIA_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")

Term = Annotated[str, Field(max_length=MAX_TERM_LENGTH)]
WarningCode: Any = Literal[tuple(WARNING_MESSAGES)]
_JSON_OBJECT = pydantic.TypeAdapter(dict[str, Any])


def parse_json_object(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        return _JSON_OBJECT.validate_json(text)
    except pydantic.ValidationError as error:
        raise UserError(f"{name} must be a JSON object: {error.errors()[0]['msg']}") from None


class DetectRequest(Settings):
    model_config = pydantic.ConfigDict(extra="ignore")  # Clients send fields meant for other servers.

    q: str | Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS)]
    api_key: str | None = None


# A client may set search options, but not the maximum output length.
_client_search_fields: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in SearchOptions.model_fields.items()
    if name not in ("beam", "n_best", "max_length_ratio", "max_length_extra")
}
_beam_field = Field(default=None, ge=1, le=MAX_BEAM, description="Beam size; 1 is greedy decoding.")
SearchFields: Any = pydantic.create_model(
    "SearchFields", __base__=Settings, beam=(int | None, _beam_field), **_client_search_fields
)


class TranslateRequest(SearchFields):
    """A number, a boolean or the glossary may be given as a string. A field that is null or empty is
    unset, except for `q`, `source`, `target` and `alternatives`.
    """

    model_config = DetectRequest.model_config

    q: str | Annotated[list[str], Field(max_length=MAX_TEXTS)] = Field(examples=["The dog sees the cat."])
    source: str = Field(
        default="auto", max_length=40, description="The source language code, or `auto` to detect it."
    )
    target: str = Field(
        default="auto", max_length=40, description="The target language code; optional if only one is served."
    )
    format: Literal["text", "html", "raw"] = "text"
    alternatives: int = Field(
        default=0, ge=0, lt=MAX_BEAM, description="The maximum number of alternative translations."
    )
    api_key: str | None = None
    glossary: dict[Term, Term] = Field(
        default_factory=dict, max_length=MAX_TERMS, description="Terms and their translations."
    )
    scores: bool = Field(default=False, description="Add `score` and `alternativeScores` to the response.")
    alignment: bool = Field(default=False, description="Add `alignment` to the response.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        normalized = {}
        known_fields = cls.model_fields
        for name, value in fields.items():
            if not (field := known_fields.get(name)):
                continue
            if isinstance(value, bool) and field.annotation is not bool:  # pydantic would read it as 0 or 1.
                raise ValueError(f"{name} cannot be true or false")
            # A null `beam` or `prune` selects the default, whatever the server's flag is.
            is_unset = value == "" or (value is None and field.default is not None)
            if not is_unset or name in ("q", "source", "target", "alternatives"):
                normalized[name] = value
        if isinstance(normalized.get("glossary"), str):
            normalized["glossary"] = parse_json_object(normalized["glossary"], "glossary")
        return normalized


class Detected(Settings):
    confidence: float = Field(ge=0, le=100)
    language: str


class Aligned(Settings):
    source: list[str]
    target: list[str]
    weights: list[list[float]] = Field(description="For each target word, its attention to each source word.")
    links: list[int] = Field(
        description="For each target word, the index of the source word with the highest weight."
    )


class TranslateReply(Settings):
    """Where `q` is a list, each field is a list with an entry for each text."""

    translatedText: str | list[str]
    alternatives: list[str] | list[list[str]] = []
    detectedLanguage: Detected | list[Detected] = []
    truncated: bool | list[bool] = Field(
        default=False, description="A sentence reached the maximum output length."
    )
    warnings: list[WarningCode] | list[list[WarningCode]] = Field(
        default=[], description="Codes of detected defects. Absent if no text has one."
    )
    score: float | list[float] = []
    alternativeScores: list[float] | list[list[float]] = []
    alignment: list[Aligned] | list[list[Aligned]] = Field(
        default=[], description="An entry for each sentence."
    )


class Language(Settings):
    code: str
    name: str
    targets: list[str]


class ModelDirection(Settings):
    source: str
    target: str


class ServedModel(Settings):
    """`name` and `sha256` are null for a model that was not loaded from a file."""

    name: str | None = Field(description="The name of the export file or of the model directory.")
    sha256: str | None = Field(
        description="The SHA-256 checksum of the export file or of model.safetensors, as it was loaded."
    )
    directions: list[ModelDirection]


class LanguageName(Settings):
    code: str
    name: str


class DefaultLanguages(Settings):
    source: LanguageName
    target: LanguageName


class FrontendSettings(Settings):
    """The settings that LibreTranslate's graphical clients read at startup."""

    charLimit: int = MAX_CHARACTERS
    frontendTimeout: int = Field(default=500, description="Milliseconds from a keystroke to the request.")
    apiKeys: bool
    keyRequired: bool
    suggestions: bool = False
    filesTranslation: bool = False
    supportedFilesFormat: list[str] = []
    language: DefaultLanguages


class Health(Settings):
    status: Literal["ok"]


class Error(Settings):
    error: str


def build_openapi_document(title: str = "torchnmt") -> dict[str, Any]:
    models: list[type[Settings]] = [
        TranslateRequest,
        DetectRequest,
        TranslateReply,
        Detected,
        Language,
        ServedModel,
        FrontendSettings,
        Health,
        Error,
    ]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def describe_content(
        model: type, media_types: tuple[str, ...] = ("application/json",), is_array: bool = False
    ) -> dict[str, Any]:
        schema = {"$ref": f"#/components/schemas/{model.__name__}"}
        return {
            "content": dict.fromkeys(
                media_types, {"schema": {"type": "array", "items": schema} if is_array else schema}
            )
        }

    error_descriptions = {
        "400": "The request is invalid, or exceeds a limit.",
        "403": "The API key is missing or invalid.",
        "413": "The body is too large.",
        "429": "The queue is full; `Retry-After` is the number of seconds to wait.",
        "503": "The server is stopping.",
    }

    def describe_operation(
        summary: str, response: dict[str, Any], error_statuses: str = "", request_model: type | None = None
    ) -> dict[str, Any]:
        error_responses = {
            status: {"description": error_descriptions[status], **describe_content(Error)}
            for status in error_statuses.split()
        }
        request_body = (
            {
                "requestBody": {
                    "required": True,
                    **describe_content(request_model, ("application/json", *FORM_MEDIA_TYPES)),
                }
            }
            if request_model
            else {}
        )
        return {
            "summary": summary,
            **request_body,
            "responses": {"200": {"description": summary, **response}, **error_responses},
        }

    return {
        "openapi": "3.1.0",
        "info": {
            "title": title,
            "description": "torchnmt's implementation of LibreTranslate's API.",
            "version": importlib.metadata.version("jaxnmt"),
        },
        "paths": {
            "/translate": {
                "post": describe_operation(
                    "Translations",
                    describe_content(TranslateReply),
                    " ".join(error_descriptions),
                    TranslateRequest,
                )
            },
            "/detect": {
                "post": describe_operation(
                    "The languages of the texts",
                    describe_content(Detected, is_array=True),
                    " ".join(error_descriptions),
                    DetectRequest,
                )
            },
            "/languages": {
                "get": describe_operation(
                    "The languages that are served", describe_content(Language, is_array=True), "503"
                )
            },
            "/models": {
                "get": describe_operation(
                    "The models that are served", describe_content(ServedModel, is_array=True), "403 503"
                )
            },
            "/frontend/settings": {
                "get": describe_operation(
                    "Limits and features, for clients", describe_content(FrontendSettings), "503"
                )
            },
            "/health": {
                "get": describe_operation(
                    "Whether the server accepts requests", describe_content(Health), "503"
                )
            },
            "/metrics": {
                "get": describe_operation("Prometheus metrics", {"content": {"text/plain": {}}}, "403 503")
            },
        },
        "components": {"schemas": schemas["$defs"]},
    }
