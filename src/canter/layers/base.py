"""`Layer`: fields, parameters and children, with all that follows from them."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Self, cast, dataclass_transform

import numpy as np

from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import active, is_tracing
from canter.layers import limits
from canter.layers.fields import initializers_of, shown
from canter.locks import new_lock
from canter.memory import Array, Shape
from canter.parameter import Parameter

USER_LAYERS: dict[tuple[str, str], type["Layer"]] = {}
"""Users' classes by module and name, the latest last. Model files look their layers up here."""

_INFERRED = ("inputs", "features")
_revisions = itertools.count(1)
_building = new_lock()


class Changes:
    """`latest` rises whenever any layer changes, so one comparison shows that nothing is stale."""

    latest = 0


class Home(NamedTuple):
    """What a layer has from the network that it stands in."""

    seed: tuple[int, ...]
    dtype: np.dtype[Any]
    seeded: bool
    """The user chose the seed, so another network does not replace it."""

    def seed_for(self, name: str) -> tuple[int, ...]:
        return (*self.seed, zlib.crc32(name.encode()))


@dataclass_transform(eq_default=False)
class Layer:
    """The base of all layers. A subclass is a dataclass, whose fields drive `repr` and saving.

    Declare parameters and inner layers in `build`, and compose array operations in `forward`.
    A field named `inputs` or `features` may be None, and is then taken from the first data.

    >>> class Scale(ct.Layer):
    ...     features: int | None
    ...
    ...     def build(self):
    ...         self.gain = ct.Parameter((self.features,), 2.0)
    ...
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> Scale(None)([1, 2, 3]).tolist()
    [2.0, 4.0, 6.0]
    """

    random_alone: ClassVar[bool] = False
    """Called outside a network, it acts as in training."""

    trainable = True
    _parameters: dict[str, Parameter]
    _derived: dict[Any, Any]
    """What has been worked out from the layer, and is left out of its copies."""
    _given: tuple[tuple[Any, ...], dict[str, Any]] | None
    """The arguments of a user's own `__init__`: it may do anything, so loading calls it again."""
    _home: Home | None = None
    _input_names: list[str] | None = None
    """The columns of the frame that it has been trained on, at the start of a network."""
    _built = _constructed = _handwritten = False
    _revision = 0

    def __init_subclass__(cls) -> None:
        cls._handwritten |= "__init__" in vars(cls) and not cls.is_builtin()
        # A class that adds no field keeps the `__init__` that it inherits, such as `(*layers)`.
        init = bool(cls.__annotations__) or not dataclasses.is_dataclass(cls)
        init &= not (cls._handwritten or "__init__" in vars(cls))
        dataclasses.dataclass(eq=False, repr=False, init=init)(cls)
        if not cls.is_builtin():
            USER_LAYERS.pop((cls.__module__, cls.__name__), None)
            USER_LAYERS[cls.__module__, cls.__name__] = cls

    @classmethod
    def is_builtin(cls) -> bool:
        return cls.__module__.startswith("canter.")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        given = (args, kwargs) if cls._handwritten else None
        vars(layer).update(_parameters={}, _derived={}, _given=given)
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
        """Declare parameters and inner layers as attributes. Runs when all sizes are known."""

    def forward(self, x: Tensor) -> Any:
        """One sample's output. Parameters are tensors here, and inner layers can be called."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def input_size(self, shape: Shape) -> int:
        """The value for a size that was left None, given a sample's shape."""
        return shape[0] if shape else 1

    def takes_single(self, paired: bool) -> bool | None:
        """Whether a flat array is one sample, and not rows of one number. None: ask the next.

        `paired` says that it came with as many targets as it has numbers.
        """
        for size in (vars(self)[name] for name in _INFERRED if name in vars(self)):
            if isinstance(size, int | tuple | None):
                return not paired if size is None else size not in (1, (1,))
        answers = (child.takes_single(paired) for _, child in self.children())
        return next((answer for answer in answers if answer is not None), None)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        if name in self._parameters:
            parameter = self._parameters[name]
            return parameter.tensor() if is_tracing() else parameter.array
        waiting = self._constructed and not self._built and not name.startswith("_")
        hint = " yet: its input size comes from the first data" if waiting else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and (self._constructed or self._built) and self.is_builtin():
            self._check_known(name)
        if isinstance(value, Parameter):
            self._declare_parameter(name, value)
        elif name in self._parameters:
            self._parameters[name].assign(value, f"The {name} of {type(self).__name__}")
        elif name.startswith("_") or isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
        elif self._constructed:
            self._change_attribute(name, value)
        else:
            vars(self)[name] = value
            self._changed()

    def _check_known(self, name: str) -> None:
        """A finished built-in layer would never read a new attribute. A user's layer might."""
        known = [*self.fields(), *self._parameters, "trainable"]
        if name not in (*known, *vars(self)):
            waiting = " yet" if name in ("weight", "bias") and not self._built else ""
            raise AttributeError(
                f"{self!r} has no {name} to assign{waiting}, only {', '.join(known)}."
            )

    def _declare_parameter(self, name: str, parameter: Parameter) -> None:
        if name in self.__dataclass_fields__ or hasattr(type(self), name):
            raise TypeError(
                f"{type(self).__name__}.{name} is a field or a method, so it cannot also be a "
                "Parameter. Give the parameter another name."
            )
        vars(self).pop(name, None)
        self._parameters[name] = parameter
        self._changed()

    def _change_attribute(self, name: str, value: Any) -> None:
        is_field = name in self.__dataclass_fields__
        if name in ("weight", "bias") and not (is_field or isinstance(value, Layer | None)):
            raise AttributeError(f"{self!r} has no {name} to assign{' yet' * (not self._built)}.")
        if self._built and name in initializers_of(self):
            raise ValueError(f"It is too late for {name}. Assign the weights of {self!r} instead.")
        shapes = self._declared_shapes() if is_field else None
        with self._all_or_nothing():
            vars(self)[name] = value
            if is_field:
                self._constructed = False
                self.check()
                self._constructed = True
            if any(inner is self for _, child in self.children() for _, inner in child._descend()):
                raise ValueError("A network or a layer cannot contain itself.")
            if is_field and shapes != self._declared_shapes():
                raise ValueError(
                    f"{name}={value!r} does not suit the weights that this "
                    f"{type(self).__name__} has already. Make a new layer."
                )

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = vars(self) | {"_parameters": dict(self._parameters)}
        try:
            yield
        except BaseException:
            for name in vars(self).keys() - before.keys():
                del vars(self)[name]
            vars(self).update(before)
            raise
        finally:
            self._changed()

    def _declared_shapes(self) -> dict[str, Shape] | None:
        """Of the parameters that `build` would declare now. They are never drawn."""
        if not self._built or self._unknown_sizes():
            return None
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _parameters={}, _derived={}, _constructed=False, _built=False)
        twin.build()
        return {name: parameter.shape for name, parameter in twin._parameters.items()}

    def _changed(self) -> None:
        self._revision = Changes.latest = next(_revisions)

    def __getstate__(self) -> dict[str, Any]:
        # Initializers that have acted may be lambdas, which pickle refuses.
        starts = initializers_of(self) if self._built else {}
        spent = {name: start for name, start in starts.items() if getattr(self, name) is not None}
        own = {"_derived": {}, "_revision": 0, "_parameters": dict(self._parameters)}
        return vars(self) | spent | own

    def fields(self) -> dict[str, Any]:
        fields = dataclasses.fields(cast(Any, self))
        return {field.name: getattr(self, field.name, None) for field in fields}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(shown(self))})"

    # Building

    def _unknown_sizes(self) -> list[str]:
        return [name for name in _INFERRED if vars(self).get(name, 0) is None]

    def _build(self) -> None:
        constructed, self._constructed = self._constructed, False
        self.build()
        self._built, self._constructed = True, constructed
        if self._home:
            self.adopt(self._home)

    def _build_for(self, shape: Shape) -> None:
        """Take the missing sizes from the data. If that fails, other data may try again."""
        with _building, self._all_or_nothing():
            if not self._built:
                for name in self._unknown_sizes():
                    setattr(self, name, self.input_size(shape))
                self._build()
                limits.check_inferred([p.shape for p in self.state().values()])
                self.parameters()  # an initializer that fails does so here

    def adopt(self, home: Home) -> None:
        """Take seeds and the float type from a network."""
        if not (self._built or self._unknown_sizes()):  # after a user's own `__init__`
            self._build()
        if self._home:
            dtype = max(home.dtype, self._home.dtype)
            home = (self._home if self._home.seeded else home)._replace(dtype=dtype)
        self._home = home
        for name, parameter in self._parameters.items():
            if parameter.adopt(home.seed_for(name), home.dtype):
                self._changed()
        for name, child in self.children():
            child.adopt(home._replace(seed=home.seed_for(name)))

    # The tree of layers

    def children(self) -> Iterator[tuple[str, "Layer"]]:
        """The layers in public attributes, also within tuples, lists and dicts."""
        for name, value in list(vars(self).items()):
            if name[0] != "_" and isinstance(value, _HOLDERS):
                for key, child in _layers_in(value, name):
                    yield key.removeprefix("layers."), child

    def _descend(self, prefix: str = "", trainable: bool = False) -> Iterator[tuple[str, "Layer"]]:
        if self.trainable or not trainable:
            yield prefix, self
            for name, child in self.children():
                yield from child._descend(f"{prefix}{name}.", trainable)

    def walk(self, trainable: bool = False) -> list[tuple[str, "Layer"]]:
        """This layer and all inside it, or all that are not frozen, with their keys' prefixes."""
        latest = Changes.latest
        made, layers = self._derived.get(trainable, (None, []))
        if made != latest:
            layers = list(self._descend("", trainable))
            self._derived[trainable] = latest, layers
        return cast(list[tuple[str, Layer]], layers)

    def state(self, trainable: bool = False) -> dict[str, Parameter]:
        """All parameters, learned or not. One that is shared has the key of its first place."""
        keys: dict[Parameter, str] = {}
        for prefix, layer in self.walk(trainable):
            for name, parameter in layer._parameters.items():
                keys.setdefault(parameter, prefix + name)
        return {key: parameter for parameter, key in keys.items()}

    def parameters(self) -> dict[str, Array]:
        """The learned arrays themselves, by key: writing to them changes the layer."""
        return {key: state.array for key, state in self.state().items() if state.learned}

    # Calling

    def __call__(self, x: Any, *, layout: Any = "BCHW", training: bool | None = None) -> Any:
        """The output, as a network of this one layer would give it."""
        if isinstance(x, Tensor):
            return self.apply(x)
        network = self._network(layout, self._home.dtype if self._home else np.dtype(np.float32))
        return network(x, self.random_alone if training is None else training)

    def _network(self, layout: Any, dtype: np.dtype[Any]) -> Any:
        from canter.network import Network

        if (layout, dtype) not in self._derived:
            self._derived[layout, dtype] = Network.borrowing([self], None, dtype, layout)
        return self._derived[layout, dtype]

    def apply(self, x: Tensor) -> Tensor:
        """Add this layer to the graph that is being built."""
        trace = active()
        outside = trace.batch_statistics
        trace.batch_statistics = outside and self.trainable
        try:
            if not self._built:
                self._build_for(x.shape)
            result = self.forward(x)
            if not isinstance(result, Tensor) or not result.batched:
                name = type(self).__name__
                raise TypeError(f"{name}.forward must give a tensor computed from its input.")
            limits.check_sample(result.shape)
        except ShapeError as error:
            error.name_layer(self)
            raise
        finally:
            trace.batch_statistics = outside
        return result.stored()


_HOLDERS = (Layer, tuple, list, dict)


def _layers_in(value: Any, key: str) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, Layer):
        yield key, value
    else:
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, _HOLDERS):
                yield from _layers_in(item, f"{key}.{place}")
