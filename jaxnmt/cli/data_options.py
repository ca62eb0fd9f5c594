"""The corpus flags that `train`, `distill` and `tune` share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nmtcore.cli.app import Command, with_flags

if TYPE_CHECKING:
    from jaxnmt.config.overrides import ConfigDict


LanguageOption = Annotated[
    str | None,
    typer.Option(help="A language code, or a comma-separated list such as de,fr. Default: the file suffix."),
]


def _create_path_option(help_text: str) -> Any:
    return Annotated[Path | None, typer.Option(help=help_text)]


def with_data_options(has_general_corpus: bool) -> Callable[[Command], Command]:
    """Add the corpus flags to a command. `has_general_corpus` adds the --general-* flags of fine-tuning."""
    flags = {
        "source": _create_path_option("Source side of the training corpus: plain text or an IWSLT format."),
        "target": _create_path_option("Target side of the training corpus."),
        "corpus": Annotated[
            list[Path] | None,
            typer.Option(
                help="A training corpus with both sides in one file: TSV, CSV, JSON Lines or TMX. "
                "May be repeated."
            ),
        ],
        "source_lang": LanguageOption,
        "target_lang": LanguageOption,
    }
    roles = {
        "valid": ("validation set", "Default: held out of the training corpus."),
        "test": ("test set", "Its pairs are excluded from training."),
    }
    if has_general_corpus:
        roles["general"] = ("general-domain corpus", "It is mixed into the fine-tuning data.")
    for role, (noun, remark) in roles.items():
        flags[f"{role}_source"] = _create_path_option(f"Source side of the {noun}. {remark}")
        flags[f"{role}_target"] = _create_path_option(f"Target side of the {noun}.")
        flags[f"{role}_corpus"] = _create_path_option(f"The {noun}, with both sides in one file.")
    return with_flags({name: (annotation, None) for name, annotation in flags.items()})


def _drop_unset(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def build_overrides(
    assignments: list[str] | None, data_flags: dict[str, Any], **section_flags: dict[str, Any]
) -> "ConfigDict":
    """Merge `data_flags`, other sections' flags and KEY.PATH=VALUE `assignments`, which take precedence."""
    from jaxnmt.config.overrides import merge_configs, parse_overrides

    data = _drop_unset(data_flags)
    general_corpus = {
        name.removeprefix("general_"): data.pop(name) for name in list(data) if name.startswith("general_")
    }
    corpora: list[dict[str, Any]] = [{"corpus": path} for path in data.pop("corpus", [])]
    if general_corpus:
        corpora.append(general_corpus | {"general": True})
    if corpora:
        data["corpora"] = corpora
    sections = {section: _drop_unset(flags) for section, flags in section_flags.items()}
    return merge_configs({"data": data, **sections}, parse_overrides(assignments or []))
