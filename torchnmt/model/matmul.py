"""The matrix multiplication that the model uses: oneDNN's kernels, if this build of Torch has them."""

import torch

from torchnmt.ops.linear import pack_plain, project_plain
from torchnmt.ops.onednn import pack_onednn, project_onednn

# A build of Torch without oneDNN, as on macOS, cannot even compile a call to it.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
pack_matrix = pack_onednn if _HAS_ONEDNN else pack_plain
project = project_onednn if _HAS_ONEDNN else project_plain
