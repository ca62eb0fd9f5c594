"""Routing: from a request's language codes, or the detected language, to a model and a glossary."""

import collections
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nmtcore.errors import UserError
from nmtcore.inference.translator import Translator
from nmtcore.languages import (
    Direction,
    accepts_source,
    find_language,
    get_base_language,
    is_language_group,
    match_languages,
    match_targets,
)
from nmtcore.readers.pairs import MissingLanguageError
from nmtcore.text.glossary import Glossary
from torchnmt.serve.detection import Detection, LanguageDetector, list_detectable_languages, sample_words

_MAX_CACHED_CODE_PAIRS = 1024  # Bounded, because clients choose the codes.
_LIBRETRANSLATE_CODES = {"pb": "pt-BR", "zt": "zh-Hant"}


class Route(NamedTuple):
    translator: Translator
    glossary: Glossary
    model_direction: Direction  # Its source may be a language group.


def get_language_name(code: str) -> str:
    return language.name if (language := find_language(code)) else code


def _read_glossary(path: Path, direction: Direction, requires_languages: bool) -> Glossary:
    try:
        return Glossary.read(path, direction, requires_languages)
    except MissingLanguageError:
        raise
    except UserError as error:
        raise UserError(f"cannot use {path} for {direction}: {error}") from None


class Router:
    def __init__(self, translators: Sequence[Translator], glossaries: Sequence[Path] = ()) -> None:
        self.routes: dict[Direction, Route] = {}
        for translator in translators:
            for direction in translator.directions:
                if direction in self.routes:
                    raise UserError(f"two of the models translate {direction}; serve one for each pair")
                self.routes[direction] = Route(translator.for_languages(*direction), Glossary(), direction)
        self.languages = list(dict.fromkeys(code for direction in self.routes for code in direction))
        self._group_directions = [
            direction for direction in self.routes if is_language_group(direction.source)
        ]
        # For a model whose source is a group: the terms of each member, by base language.
        self._member_glossaries: dict[Direction, Glossary] = {}
        self._directions_by_codes: dict[tuple[str, str], list[Direction]] = {}
        for path in glossaries:
            self._add_glossary(path)
        members = list_detectable_languages() if self._group_directions else []
        served_languages = set(map(get_base_language, self.languages))
        self._detector = LanguageDetector(
            self.languages + [code for code in members if get_base_language(code) not in served_languages]
        )

    def _add_glossary(self, path: Path) -> None:
        """Add the file to each direction whose languages it has. Any other defect in it is an error."""
        covered_groups = [
            group for group in self._group_directions if self._add_member_glossaries(path, group)
        ]
        errors = []
        for direction, route in self.routes.items():
            if direction not in covered_groups:
                try:
                    glossary = _read_glossary(path, direction, requires_languages=len(self.routes) > 1)
                    self.routes[direction] = route._replace(glossary=glossary.merge_over(route.glossary))
                except MissingLanguageError as error:
                    errors.append(error)
        if len(errors) == len(self.routes):
            raise errors[0]

    def _add_member_glossaries(self, path: Path, group_direction: Direction) -> bool:
        """Returns whether the file has any source language for the target of `group_direction`."""
        has_members = False
        for source in list_detectable_languages():
            direction = Direction(get_base_language(source), group_direction.target)
            with contextlib.suppress(MissingLanguageError):
                glossary = _read_glossary(path, direction, requires_languages=True)
                existing = self._member_glossaries.get(direction, Glossary())
                self._member_glossaries[direction] = glossary.merge_over(existing)
                has_members = True
        return has_members

    def list_languages(self) -> list[dict[str, object]]:
        """The response of `GET /languages`."""
        return [
            {
                "code": code,
                "name": get_language_name(code),
                "targets": [target for source, target in self.routes if source == code],
            }
            for code in self.languages
        ]

    def _find_group_direction(self, target: str) -> Direction | None:
        """The fallback model into `target`: the only language-group model, or else the `mul` one.

        A group's members are unknown, so there is no other way to select among several groups.
        """
        groups = [direction for direction in self._group_directions if direction.target == target]
        return (
            groups[0]
            if len(groups) == 1
            else next((group for group in groups if group.source == "mul"), None)
        )

    def _match_directions(self, source: str, target: str) -> list[Direction]:
        """The directions into the served language `target` that accept the requested `source`."""
        sources = [direction.source for direction in self.routes if direction.target == target]
        if matches := sources if source == "auto" else match_languages(source, sources):
            return [Direction(match, target) for match in matches]
        group = self._find_group_direction(target)
        if group and accepts_source(group.source, source) and not match_targets(source, [target]):
            member = get_base_language(source)
            return [group if member == target else Direction(member, target)]  # as for zh-Hant to zh
        return []

    def resolve_directions(self, source: str, target: str) -> list[Direction]:
        """The directions that match a request's codes, all with one target. Raises UserError otherwise.

        A direction from a served language to itself matches without a model.
        """
        if (directions := self._directions_by_codes.get((source, target))) is None:
            directions = self._find_directions(source, target)
            if len(self._directions_by_codes) < _MAX_CACHED_CODE_PAIRS:
                self._directions_by_codes[source, target] = directions
        return directions

    def _find_directions(self, source: str, target: str) -> list[Direction]:
        source, target = (_LIBRETRANSLATE_CODES.get(code.lower(), code.lower()) for code in (source, target))
        targets = list(dict.fromkeys(direction.target for direction in self.routes))
        directions = [
            direction
            for match in (targets if target == "auto" else match_targets(target, targets))
            for direction in self._match_directions(source, match)
        ]
        languages = match_targets(target, self.languages)
        if len(languages) == 1 and languages == match_targets(source, self.languages):
            return [Direction(languages[0], languages[0])]
        if len({direction.target for direction in directions}) != 1:
            problem = "more than one model" if directions else "no model"
            raise UserError(
                f"{problem} translates {source or 'auto':.20} to {target or 'auto':.20}; "
                f"available directions: {', '.join(map(str, self.routes))}"
            )
        return directions

    def find_route(self, direction: Direction) -> Route | None:
        """None for a direction from a language to itself that has no model."""
        if direction in self.routes or direction.source == direction.target:
            return self.routes.get(direction)
        group = self._find_group_direction(direction.target)
        assert group, direction
        route = self.routes[group]
        return route._replace(
            translator=route.translator.for_languages(*direction),
            glossary=self._member_glossaries.get(direction, Glossary()).merge_over(route.glossary),
        )

    def detect_languages(self, texts: Sequence[str]) -> list[Detection]:
        """The detected languages with their mean confidences, ranked by confidence-weighted text length."""
        confidences, weights = collections.defaultdict(list), collections.defaultdict[str, float](float)
        for text in texts:
            confidence, language = self._detector.rank_languages(sample_words(text))[0]
            confidences[language].append(confidence)
            weights[language] += confidence * len(text)
        return [
            Detection(round(sum(confidences[language]) / len(confidences[language]), 1), language)
            for language in sorted(weights, key=lambda language: -weights[language])
        ]

    def select_direction(self, text: str, directions: list[Direction]) -> tuple[Direction, Detection]:
        """Detect which of `directions` fits `text`; target to target if it is certainly in that language."""
        target, words = directions[0].target, sample_words(text)
        ranking = self._detector.rank_languages(words)
        sources = [direction.source for direction in directions]
        group = self._find_group_direction(target)
        if group in directions and ranking[0].confidence:
            sources = [
                candidate.language
                for candidate in ranking
                if candidate.language != target and not is_language_group(candidate.language)
            ]
        if get_base_language(ranking[0].language) == get_base_language(target) and target not in sources:
            if self._detector.is_certain(words, target, sources):
                return Direction(target, target), ranking[0]
            if group in directions:
                return group, ranking[0]
        detection = next(candidate for candidate in ranking if candidate.language in sources)
        if not group and is_language_group(detection.language):
            raise UserError(
                f"more than one model translates auto to {target}; set source to {' or '.join(sources)}"
            )
        return (self._match_directions(detection.language, target) or directions)[0], detection
