"""Access to a checkpoint's tensors that detects missing and unused ones."""

import numpy as np

from nmtcore.errors import UserError
from nmtcore.model.weights import Weights, format_names


class Tensors:
    """The tensors that an importer has not consumed yet. `origin` is for error messages."""

    def __init__(self, tensors: Weights, origin: str) -> None:
        self._remaining = tensors
        self._origin = origin

    def __contains__(self, name: str) -> bool:
        return name in self._remaining

    def pop(self, name: str) -> np.ndarray:
        """Remove the tensor `name`, and return it as float32."""
        if name not in self._remaining:
            raise UserError(f"{self._origin} lacks the tensor {name}")
        return self._remaining.pop(name).astype(np.float32, copy=False)

    def pop_concatenated(self, *names: str) -> np.ndarray:
        """Concatenate projections of the same input along axis 0, as for a fused QKV projection."""
        parts = [self.pop(name) for name in names]
        if len({part.shape for part in parts}) > 1:
            raise UserError(f"{self._origin}: {', '.join(names)} differ in shape")
        return np.concatenate(parts)

    def pop_tied(self, *names: str) -> np.ndarray:
        """Return a tied tensor, which the checkpoint may store under any or all of `names`."""
        present_names = [name for name in names if name in self]
        first_name, *aliases = present_names or names[:1]  # If none is present, `pop` raises the error.
        tensor = self.pop(first_name)
        for alias in aliases:
            if not np.array_equal(self.pop(alias), tensor):
                raise UserError(f"{self._origin}: config.json ties {alias} to {first_name}, but they differ")
        return tensor

    def check_all_consumed(self) -> None:
        if self._remaining:
            raise UserError(
                f"{self._origin} has tensors that the model does not use: {format_names(self._remaining)}"
            )
