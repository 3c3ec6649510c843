"""The names that model files give to layer classes. A name, once here, stays for ever."""

from canter.files.errors import ModelFileError
from canter.functions.special import PReLU, RReLU
from canter.layers.base import USER_LAYERS, Layer
from canter.layers.containers import Chain, Concat, Residual
from canter.layers.dense import Dense, Embedding
from canter.layers.normalization import BatchNorm, LayerNorm, Standardize
from canter.layers.shapes import Columns, Dropout, Flatten, Reshape
from canter.layers.spatial import Conv, GlobalMeanPool, MaxPool, MeanPool
from canter.network import Network

LAYERS: dict[str, type[Layer]] = {
    "BatchNorm": BatchNorm,
    "Chain": Chain,
    "Columns": Columns,
    "Concat": Concat,
    "Conv": Conv,
    "Dense": Dense,
    "Dropout": Dropout,
    "Embedding": Embedding,
    "Flatten": Flatten,
    "GlobalMeanPool": GlobalMeanPool,
    "LayerNorm": LayerNorm,
    "MaxPool": MaxPool,
    "MeanPool": MeanPool,
    "Network": Network,
    "Reshape": Reshape,
    "Residual": Residual,
    "Standardize": Standardize,
    "prelu": PReLU,
    "rrelu": RReLU,
}
_NAMES = {cls: name for name, cls in LAYERS.items()}


def name_of(cls: type[Layer]) -> str:
    """A user's class is named "module:Class"."""
    return _NAMES.get(cls) or f"{cls.__module__}:{cls.__name__}"


def named(name: str) -> type[Layer]:
    """Only looks among classes that are defined already: a file never causes an import."""
    module, is_users, short = name.rpartition(":")
    if not is_users:
        if name not in LAYERS:
            raise ValueError(f"it has an unknown layer {name!r}. A newer canter may read it")
        return LAYERS[name]
    # The class may have moved since, say from a notebook into a module.
    namesakes = (cls for (_, known), cls in reversed(USER_LAYERS.items()) if known == short)
    if found := USER_LAYERS.get((module, short)) or next(namesakes, None):
        return found
    raise ModelFileError(
        f"The model has a layer of the class {short!r:.100}, which is not registered. "
        "Defining a subclass of ct.Layer registers it: import that class before loading."
    )
