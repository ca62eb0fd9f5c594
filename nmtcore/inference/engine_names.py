"""The engines that can run an export. The command line reads this without importing NumPy."""

from typing import Literal

EngineName = Literal["auto", "torchscript"]
ENGINE_HELP = "`auto` runs the weights on the fastest kernels; `torchscript` runs an export's own program."
