"""Finding and parsing recipes, which are YAML files of config values."""

import importlib.resources
import io
from pathlib import Path
from typing import Any

import yaml

from jaxnmt.config.overrides import ConfigDict
from jaxnmt.config.schema import Config
from nmtcore.errors import UserError
from nmtcore.readers.lines import read_lines
from nmtcore.settings import find_nearest_key


class _RecipeLoader(yaml.SafeLoader):
    """A SafeLoader that rejects duplicate keys, and does not read `no` (Norwegian) as false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' appears twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


# Booleans stay strings here. Config converts them for its boolean fields.
_RecipeLoader.add_constructor("tag:yaml.org,2002:bool", lambda _, node: node.value)


def _parse_yaml(text: str, origin: object) -> Any:
    stream = io.StringIO(text)  # With a str, errors would quote the line, which may hold a password.
    stream.name = str(origin)
    try:
        return yaml.load(stream, _RecipeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def list_shipped_recipes() -> dict[str, Path]:
    directory = Path(str(importlib.resources.files("jaxnmt_recipes")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_recipe(name_or_path: str) -> ConfigDict:
    recipe_paths = list_shipped_recipes()
    path = recipe_paths.get(name_or_path, Path(name_or_path))
    if not path.exists():
        suggestion = find_nearest_key(name_or_path, recipe_paths)
        raise UserError(
            f"there is no recipe or file '{name_or_path}'; did you mean '{suggestion}'? "
            f"The recipes are {', '.join(recipe_paths)}"
        )
    values = _parse_yaml("\n".join(read_lines(path)), path)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold sections such as 'data:' and 'train:'")
    for name in Config.model_fields:  # Otherwise a flag would silently replace the invalid value.
        if not isinstance(values.get(name) or {}, dict):
            raise UserError(f"{path}: '{name}' must be a section of keys and values")
    return {section: content for section, content in values.items() if content is not None}
