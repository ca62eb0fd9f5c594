"""Conversion between the model directory's flat weights and Flax's nested parameters."""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from nmtcore.model.weights import Weights

Params = dict[str, Any]
DOMAIN_CLASSIFIER = "domain_classifier"  # The key of parameters that are trained, but not saved as weights.


def weights_to_params(weights: Weights) -> Params:
    return unflatten_dict({name.replace("layers.", "layers_"): value for name, value in weights.items()}, ".")


def params_to_weights(params: Params) -> Weights:
    model_params = {name: subtree for name, subtree in params.items() if name != DOMAIN_CLASSIFIER}
    flat_params = flatten_dict(model_params, sep=".")
    # np.array copies, because the training step donates its parameters' buffers.
    return {name.replace("layers_", "layers."): np.array(value) for name, value in flat_params.items()}
