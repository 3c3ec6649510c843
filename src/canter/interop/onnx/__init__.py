"""ONNX models, written for each operation of a network's graph and not for each layer."""

from canter.extras import require

require("onnx", "onnx")

from canter.interop.onnx.model import export  # noqa: E402

__all__ = ["export"]
