"""What canter should compute, written naively in float64 NumPy.

It reads the fields of canter's layers, losses and optimizers, and runs none of their code.
"""

from reference.model import Model
from reference.tape import rounding

__all__ = ["Model", "rounding"]
