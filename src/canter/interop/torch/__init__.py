"""Networks to and from `torch.nn.Sequential`."""

from canter.extras import require

require("torch", "torch")

from canter.interop.torch.exporting import to_torch  # noqa: E402
from canter.interop.torch.importing import from_torch  # noqa: E402

__all__ = ["from_torch", "to_torch"]
