"""`Layer`: fields, parameters and children, with all that follows from them."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import numpy as np

from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import active, is_tracing
from canter.memory import Array, Shape
from canter.parameter import Parameter

LAYERS: dict[str, type["Layer"]] = {}
"""Every layer class that has been defined, by the name that model files use."""

_INFERRED = ("inputs", "features")
_revisions = itertools.count(1)


class Changes:
    """`latest` rises whenever any layer changes, so one comparison shows that nothing is stale."""

    latest = 0


class Home(NamedTuple):
    """What a layer has from the network that it stands in."""

    seed: tuple[int, ...]
    dtype: np.dtype[Any]
    seeded: bool
    """The user chose the seed, so another network does not replace it."""


@dataclass_transform(eq_default=False)
class Layer:
    """The base of all layers. A subclass is a dataclass, whose fields drive `repr` and saving.

    Declare parameters and inner layers in `build`, and compose array operations in `forward`.
    A field named `inputs` or `features` may be None, and is then taken from the first data.
    """

    random_alone: ClassVar[bool] = False
    """Called outside a network, it acts as in training."""

    trainable = True
    _parameters: dict[str, Parameter]
    _home: Home | None = None
    _built = _constructed = False
    _revision = 0
    _keeps_arguments = False
    """A user's own `__init__` may do anything, so loading has to call it again."""

    def __init_subclass__(cls) -> None:
        builtin, handwritten = cls.__module__.startswith("canter."), "__init__" in vars(cls)
        cls._keeps_arguments = not builtin and (handwritten or cls._keeps_arguments)
        dataclasses.dataclass(eq=False, repr=False, init=not (handwritten or cls._keeps_arguments))(
            cls
        )
        LAYERS[cls.registered_name()] = cls

    @classmethod
    def registered_name(cls) -> str:
        return cls.__name__ if cls.__module__.startswith("canter.") else f"user.{cls.__name__}"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__new__(cls)
        vars(layer).update(_parameters={}, _alone={})
        layer._given = (args, kwargs) if cls._keeps_arguments else None
        return layer

    def __post_init__(self) -> None:
        self.check()
        self._constructed = True
        if not self._unknown_sizes():
            self._build()

    # What subclasses write

    def check(self) -> None:
        """Validate the fields and put them in their usual form. Runs again when one is assigned."""

    def build(self) -> None:
        """Declare parameters and inner layers as attributes. Runs once, when all sizes are known."""

    def forward(self, x: Tensor) -> Any:
        """One sample's output. Parameters are tensors here, and inner layers can be called."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def input_size(self, shape: Shape) -> int:
        """The value for a size that was left None, given a sample's shape."""
        return shape[0] if shape else 1

    # Attributes

    def __getattr__(self, name: str) -> Any:
        if name in self._parameters:
            parameter = self._parameters[name]
            return parameter.tensor() if is_tracing() else parameter.array
        waiting = self._constructed and not self._built and not name.startswith("_")
        hint = " yet: its input size comes from the first data" if waiting else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        elif name in self._parameters and not isinstance(value, Parameter):
            self._parameters[name].assign(value)
        elif isinstance(value, Parameter):
            self._parameters[name] = value
            self._changed()
        else:
            self._set_field(name, value)

    def _set_field(self, name: str, value: Any) -> None:
        stray = name in ("weight", "bias") and name not in self.__dataclass_fields__
        if self._constructed and stray and not isinstance(value, Layer | None):
            raise AttributeError(
                f"{self!r} has no {name} to assign{'' if self._built else ' yet'}."
            )
        before = dict(vars(self))
        vars(self)[name] = value
        if self._constructed and name in self.fields():
            try:
                self._constructed = False
                self.check()
                self._constructed = True
            except Exception:
                vars(self).update(before)
                raise
        self._changed()

    def _changed(self) -> None:
        self._revision = Changes.latest = next(_revisions)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_alone": {}}

    def fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    def _unknown_sizes(self) -> list[str]:
        return [name for name in _INFERRED if vars(self).get(name, 0) is None]

    def _build(self) -> None:
        self.build()
        self._built = True
        if self._home:
            self.adopt(self._home)

    # The tree of layers

    def children(self) -> Iterator[tuple[str, "Layer"]]:
        for name, value in list(vars(self).items()):
            if isinstance(value, Layer) and not name.startswith("_"):
                yield name, value
            elif isinstance(value, tuple | list) and not name.startswith("_"):
                prefix = "" if name == "layers" else f"{name}."
                yield from (
                    (f"{prefix}{n}", item)
                    for n, item in enumerate(value)
                    if isinstance(item, Layer)
                )

    def walk(self, prefix: str = "", trainable: bool = False) -> Iterator[tuple[str, "Layer"]]:
        """This layer and all inside it, or all that are not frozen, with their keys' prefixes."""
        if self.trainable or not trainable:
            yield prefix, self
            for name, child in self.children():
                yield from child.walk(f"{prefix}{name}.", trainable)

    def state(self, trainable: bool = False) -> dict[str, Parameter]:
        """All parameters, learned or not. One that is shared has the key of its first place."""
        keys: dict[Parameter, str] = {}
        for prefix, layer in self.walk(trainable=trainable):
            for name, parameter in layer._parameters.items():
                keys.setdefault(parameter, prefix + name)
        return {key: parameter for parameter, key in keys.items()}

    def parameters(self) -> dict[str, Array]:
        """The learned arrays themselves, by key: writing to them changes the layer."""
        return {
            key: parameter.array for key, parameter in self.state().items() if parameter.learned
        }

    def adopt(self, home: Home) -> None:
        """Take seeds and the float type from a network."""
        if self._home:
            dtype = max(home.dtype, self._home.dtype)
            home = (self._home if self._home.seeded else home)._replace(dtype=dtype)
        self._home = home
        for name, parameter in self._parameters.items():
            if parameter.adopt((*home.seed, zlib.crc32(name.encode())), home.dtype):
                self._changed()
        for name, child in self.children():
            child.adopt(home._replace(seed=(*home.seed, zlib.crc32(name.encode()))))

    # Calling

    def __call__(self, x: Any, *, layout: Any = "BCHW", training: bool | None = None) -> Any:
        """The output, as a network of this one layer would give it."""
        if isinstance(x, Tensor):
            return self.apply(x)
        return self._network(layout, self._home.dtype if self._home else np.dtype(np.float32))(
            x, training=self.random_alone if training is None else training
        )

    def _network(self, layout: Any, dtype: np.dtype[Any]) -> Any:
        from canter.network import Network

        if (layout, dtype) not in self._alone:
            self._alone[layout, dtype] = Network.borrowing([self], None, dtype, layout)
        return self._alone[layout, dtype]

    def apply(self, x: Tensor) -> Tensor:
        """Add this layer to the graph that is being built."""
        trace = active()
        outside, trace.batch_statistics = (
            trace.batch_statistics,
            trace.batch_statistics and self.trainable,
        )
        try:
            if not self._built:
                for name in self._unknown_sizes():
                    setattr(self, name, self.input_size(x.shape))
                self._build()
            result = self.forward(x)
        except ShapeError as error:
            error.name_layer(self)
            raise
        finally:
            trace.batch_statistics = outside
        if not isinstance(result, Tensor) or not result.batched:
            raise TypeError(
                f"{type(self).__name__}.forward must give a tensor computed from its input."
            )
        return result.stored()

    def takes_single(self, length: int) -> bool | None:
        """Whether a flat array of `length` is one sample, not that many rows. None: ask the next."""
        sizes = [vars(self)[name] for name in _INFERRED if name in vars(self)]
        if sizes:
            return sizes[0] != 1
        answers = (child.takes_single(length) for _, child in self.children())
        return next((answer for answer in answers if answer is not None), None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._arguments())})"

    def _arguments(self) -> Iterator[str]:
        values = self.fields()
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value, required = values[field.name], field.default is dataclasses.MISSING
            if field.name == "inputs" and "outputs" in values:
                yield f"{value} => {values['outputs']}"
            elif field.name == "layers":
                yield from map(repr, value)
            elif (field.name == "outputs" and "inputs" in values) or not field.repr:
                continue
            elif required or not _is_default(value, field.default):
                yield (
                    repr(value)
                    if required or field.name == "activation"
                    else f"{field.name}={value!r}"
                )


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and bool(value == default))


def initializer(default: Any) -> Any:
    """A field that only says how a parameter starts: it is not shown, and need not be saved."""
    return dataclasses.field(
        default=default, repr=False, kw_only=True, metadata={"initializer": True}
    )
