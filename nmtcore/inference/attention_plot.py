"""Heat maps of attention weights, labelled with the tokens."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nmtcore.errors import UserError, require_local_path
from nmtcore.inference.attention_maps import AttentionMaps
from nmtcore.system import atomic

_CELL_INCHES = 0.24
_MAX_FIGURE_INCHES = 40
_LABEL_FONT_SIZE = 9


def _select_weights(weights: np.ndarray, selection: str, axis_name: str) -> list[tuple[str, np.ndarray]]:
    """(title, weights) along the first axis. `selection` is "mean", "all" or an index."""
    if selection == "mean":
        return [(f"mean of {axis_name}s", weights.mean(0))]
    if selection == "all":
        return [(f"{axis_name} {index}", part) for index, part in enumerate(weights)]
    if selection not in map(str, range(len(weights))):
        raise UserError(
            f"the {axis_name} must be mean, all or a number from 0 to {len(weights) - 1}, not '{selection}'"
        )
    return [(f"{axis_name} {selection}", weights[int(selection)])]


def plot_attention(
    maps: AttentionMaps,
    path: Path | str,
    kind: str = "cross",
    layer: int | str = "mean",
    head: int | str = "mean",
) -> None:
    """Write heat maps of `maps` to `path`, a .png or .svg file.

    `kind` is "encoder", "decoder" or "cross". `layer` and `head` are each an index, "mean" or "all".
    Raises UserError for any other value.
    """
    path = require_local_path(path)
    if path.suffix.lower() not in (".png", ".svg"):
        raise UserError(f"the plot's file name must end in .png or .svg, got {path}")
    kinds = {
        "encoder": (maps.encoder, maps.source_tokens, maps.source_tokens),
        "decoder": (maps.decoder, maps.target_tokens, ["<s>", *maps.target_tokens[:-1]]),
        "cross": (maps.cross, maps.target_tokens, maps.source_tokens),
    }
    if kind not in kinds:
        raise UserError(f"the kind of attention must be {', '.join(kinds)}, not '{kind}'")
    weights, queries, keys = kinds[kind]
    panels = [
        (f"{layer_title}, {head_title}", matrix)
        for layer_title, heads in _select_weights(weights, str(layer), "layer")
        for head_title, matrix in _select_weights(heads, str(head), "head")
    ]
    row_count = len(weights) if layer == head == "all" else math.ceil(len(panels) / 4)
    column_count = math.ceil(len(panels) / row_count)
    # Labels and a title add about six cells to each panel's width and height.
    width_in_cells, height_in_cells = column_count * (max(len(keys), 8) + 6), row_count * (len(queries) + 6)
    cell_inches = min(_CELL_INCHES, _MAX_FIGURE_INCHES / max(width_in_cells, height_in_cells))
    font_size = _LABEL_FONT_SIZE * cell_inches / _CELL_INCHES
    figure = Figure(
        figsize=(width_in_cells * cell_inches + 1, height_in_cells * cell_inches + 0.4), layout="compressed"
    )
    figure.suptitle(f"{kind.capitalize()} attention")
    max_weight = max(matrix.max() for _, matrix in panels)
    for panel_number, (title, matrix) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=max_weight, interpolation="none")
        # parse_math=False keeps a token such as $x$ from being rendered as a formula.
        axes.set_xticks(range(len(keys)), keys, rotation=90, fontsize=font_size, parse_math=False)
        axes.set_yticks(range(len(queries)), queries, fontsize=font_size, parse_math=False)
        axes.tick_params(length=0)
        axes.set_title(title, fontsize=max(font_size, 8))
    figure.colorbar(image, ax=figure.axes, shrink=0.7, label="weight; each row sums to 1")
    with atomic.open_output(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=120, bbox_inches="tight")
