"""Everything that a reload replaces: the models, their glossaries and the API keys."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from nmtcore.inference.translator import Translator
from torchnmt.serve import schema
from torchnmt.serve.routing import Router, get_language_name


class Deployment:
    """Immutable. A request uses one Deployment from its start to its end."""

    def __init__(
        self, translators: Sequence[Translator], glossaries: Sequence[Path], api_keys: Collection[str]
    ) -> None:
        self.router = Router(translators, glossaries)
        self.api_keys = api_keys
        self._translators = list(translators)

    def warm_up(self) -> None:
        """Run each route and the language detector once, because their first calls are slow."""
        for route in self.router.routes.values():
            route.translator.translate(["Warm up."])
        self.router.detect_languages(["Warm up."])

    def describe_routes(self) -> list[str]:
        return [
            f"{direction}" + (f", with {len(route.glossary):,} terms" if route.glossary else "")
            for direction, route in self.router.routes.items()
        ]

    def list_models(self) -> list[dict[str, Any]]:
        """The response of `GET /models`."""
        return [
            {
                "name": translator.origin and translator.origin.name,
                "sha256": translator.origin and translator.origin.sha256,
                "directions": [direction._asdict() for direction in translator.directions],
            }
            for translator in self._translators
        ]

    def get_frontend_settings(self) -> dict[str, Any]:
        """The response of `GET /frontend/settings`."""
        target = next(iter(self.router.routes)).target
        return schema.FrontendSettings(
            apiKeys=bool(self.api_keys),
            keyRequired=bool(self.api_keys),
            language=schema.DefaultLanguages(
                source=schema.LanguageName(code="auto", name="Auto Detect"),
                target=schema.LanguageName(code=target, name=get_language_name(target)),
            ),
        ).model_dump()
