"""`Network`: the user's object. It checks what comes in, and hands the work on."""

import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from canter import checks
from canter.arrays import AxisOrder, check_order
from canter.caches import remembered
from canter.compiled.data import Data
from canter.compiled.programs import Programs
from canter.functions.activator import Activation
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import active
from canter.kernels.protocol import Job
from canter.layers.base import Changes, Home, Layer
from canter.layers.containers import Chain, as_layer
from canter.layers.shapes import Flatten
from canter.locks import new_lock
from canter.memory import Array, Shape
from canter.metrics import Metric
from canter.optimizers.base import Optimizer
from canter.parameter import Parameter
from canter.training import derivatives, edge, scoring, stepping
from canter.training.fitting import fit
from canter.training.history import History
from canter.training.options import Callback, Options, wants_bfloat16
from canter.training.standing import Standing

Path = str | os.PathLike[str]


class Network(Chain):
    """Layers in a row, compiled to machine code for the shapes that they meet.

    `layout` is the order of the caller's axes: "BCHW" (batch, channels, height, width),
    "BHWC" (channels last) or "WHCB" (all reversed).

    >>> net = ct.Network(ct.Dense(10, 5, ct.relu), ct.Dense(5, 1), seed=0)
    >>> net[0]
    Dense(10 => 5, relu)
    >>> net([[0.0] * 10] * 3).shape
    (3, 1)
    """

    seed: int | None = None
    dtype: Any = np.float32
    layout: AxisOrder = "BCHW"

    _borrowed = False

    def __init__(
        self,
        *layers: Any,
        seed: int | None = None,
        dtype: DTypeLike = np.float32,
        layout: AxisOrder = "BCHW",
    ) -> None:
        self.layers, self.seed, self.dtype, self.layout = layers, seed, dtype, layout
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._standing = Standing.new(self.seed)
        self.__setstate__({})
        self.programs()

    @classmethod
    def borrowing(
        cls, layers: Sequence[Layer], seed: int | None, dtype: DTypeLike, layout: AxisOrder
    ) -> Self:
        """A network that leaves its layers' seeds and types as they are."""
        network: Self = cls.__new__(cls)
        network._borrowed = True
        cls.__init__(network, *layers, seed=seed, dtype=dtype, layout=layout)
        return network

    def check(self) -> None:
        super().check()
        check_order(self.layout)
        self.seed = None if self.seed is None else checks.whole(self.seed, "seed", 0)
        self.dtype = np.dtype(self.dtype)
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, but is {self.dtype}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "seed" and self._constructed:
            raise AttributeError("A network's seed is given when it is made: Network(…, seed=0).")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return super().__getstate__() | dict.fromkeys(["_lock", "_programs", "_seen", "_whole"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock, self._programs = new_lock(), Programs(self.dtype, self.layout)
        self._checked = -1
        self._seen: list[tuple[Layer, int]] | None = None
        self._whole = self._standing
        """Slices count their random calls with the whole network, so that no draw repeats."""

    def programs(self) -> Programs:
        """The compiled programs, emptied if any layer has changed since they were made."""
        latest = Changes.latest
        if self._checked != latest:
            if self._seen != [(layer, layer._revision) for _, layer in self.walk()]:
                if not self._borrowed:
                    self.adopt(Home((self._standing.seed,), self.dtype, self.seed is not None))
                self._programs = Programs(self.dtype, self.layout)
                self._seen = [(layer, layer._revision) for _, layer in self.walk()]
            self._checked = latest
        return self._programs

    def reseed(self, seed: int) -> None:
        """Go on with another run's seed: for shuffling, dropout and weights not drawn yet."""
        self._standing.seed = seed
        self.adopt(Home((seed,), self.dtype, self.seed is not None))

    @property
    def standing(self) -> Standing:
        """How far training has come, and with which loss and optimizer."""
        return self._standing

    @property
    def lock(self) -> Any:
        """Held while the network is being changed."""
        return self._lock

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that the next `fit` or `step` uses, unless it is given another."""
        return self._standing.optimizer

    # The layers

    @property
    def trainable(self) -> bool:
        """Its layers hold this, so that freezing a slice freezes them in the whole network too."""
        return any(layer.trainable for layer in self._freezable()) or not self._freezable()

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in self._freezable():
            layer.trainable = value

    def _freezable(self) -> list[Layer]:
        """Activators without weights are shared by every network."""
        return [
            each for each in self.layers if each._parameters or not isinstance(each, Activation)
        ]

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Network": ...
    def __getitem__(self, index: int | slice) -> Any:
        """A layer, or for a slice a network that shares those layers and their weights."""
        if not isinstance(index, slice):
            return self.layers[self._place(index)]
        part = Network.borrowing(self.layers[index], self._standing.seed, self.dtype, self.layout)
        part._whole = self._whole
        if part.layers[:1] == self.layers[:1]:
            part.standing.columns = self._standing.columns
            part.standing.sample_shape = self._standing.sample_shape
        return part

    def _place(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no layer {index}: the network has {len(self)}, from 0.")
        return index

    def __setitem__(self, index: int, layer: Any) -> None:
        if isinstance(index, slice):
            raise TypeError("Assign layers one at a time, as in net[0] = layer.")
        layers = list(self.layers)
        layers[self._place(index)] = as_layer(layer)
        self._replace(layers)

    def __delitem__(self, index: int | slice) -> None:
        layers = list(self.layers)
        del layers[index if isinstance(index, slice) else self._place(index)]
        with self._lock:
            if layers[:1] != list(self.layers[:1]):  # the rest may take other data
                self._standing.columns = self._standing.sample_shape = None
            self._replace(layers)

    def add_layer(self, *layers: Any) -> Self:
        """Append layers. The weights that are there already stay."""
        self._replace([*self.layers, *layers])
        return self

    def _replace(self, layers: list[Any]) -> None:
        with self._lock:
            self.layers, self._borrowed = layers, False
            self.programs()

    # Outputs

    def __call__(
        self,
        x: Any,
        training: bool | None = False,
        *,
        layout: Any = None,
        precision: str | None = None,
    ) -> Any:
        """The outputs for any number of rows. `training` switches the random layers on."""
        if type(x) is np.ndarray and self._checked == Changes.latest and not (training or layout):
            shortcut = self._programs.shortcuts.get((x.shape, x.strides, x.dtype, precision))
            if shortcut:
                return shortcut(x)
        if isinstance(x, Tensor):
            return self.apply(x)
        check_order(layout := layout or self.layout)
        for place, layer in enumerate(self.layers[:-1], 1):
            if isinstance(layer, Flatten) and not layer.keep_batch:
                head, tail = self._halves(place)
                merged = head(x, training, layout=layout, precision=precision)
                return tail(merged, training, layout=layout, precision=precision)
        return self._outputs(x, bool(training), layout, precision)

    def _halves(self, place: int) -> Any:
        return remembered(self.programs().shortcuts, "halves", lambda: (self[:place], self[place:]))

    def _outputs(self, x: Any, training: bool, layout: str, precision: str | None) -> Any:
        rows, single = edge.inputs(self, x, layout)
        programs, data, words = self.programs(), Data(rows), {}
        forward = programs.forward(self, data, training, wants_bfloat16(precision, self.dtype))
        if training:  # these draws count down, so they never meet or disturb those of training
            self._whole.draws = draws = self._whole.draws + 1
            words = {Job.SEED: self._standing.seed, Job.STEP: -draws}
        out = cast(Array, forward.run(data, words)[0])
        if forward.notes["merges_batch"]:
            return out.reshape(-1)
        result = edge.outputs(out, layout, single)
        unconverted = (
            type(x) is np.ndarray and x.ndim and x.size and x.dtype == cast(Array, rows).dtype
        )
        if unconverted and layout == self.layout == "BCHW" and result.ndim and not training:
            key = (x.shape, x.strides, x.dtype, precision)
            remembered(
                programs.shortcuts, key, lambda: forward.shortcut(len(rows), result.shape), 512
            )
        return result

    def predict(self, x: ArrayLike, *, precision: str | None = None) -> Array:
        """The same as calling the network."""
        outputs: Array = self(x, precision=precision)
        return outputs

    def forward(self, x: Tensor) -> Any:
        known = active().known
        before = set(known)
        try:
            output = super().forward(x)
        except ShapeError as error:
            if self.layout != "BCHW":
                error.args = (f'{error} (Shapes are channels first, not in "{self.layout}".)',)
            raise
        used = {item for item in known.keys() - before if isinstance(item, Parameter)}
        if strays := used.difference(self.state().values()):
            raise TypeError(
                f"A layer uses weights of shape {strays.pop().shape} that it does not hold, so "
                "they would be neither trained nor saved. Make inner layers in `build`, and keep "
                "them in attributes whose names do not start with an underscore."
            )
        return output

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        loss: Any = None,
        metrics: Iterable[Metric] = (),
        *,
        sample_weight: ArrayLike | None = None,
    ) -> dict[str, float]:
        """The mean loss and each metric. The loss defaults to the one last trained with."""
        return scoring.evaluate(self, x, y, loss, metrics, sample_weight)

    # Derivatives

    def gradients(
        self,
        x: ArrayLike,
        y: ArrayLike,
        loss: Any = None,
        *,
        sample_weight: ArrayLike | None = None,
    ) -> tuple[float, dict[str, Array]]:
        """The batch's loss and its gradients, keyed like `parameters()`. Nothing changes."""
        return derivatives.gradients(self, x, y, loss, sample_weight)

    def vjp(self, x: ArrayLike, cotangent: ArrayLike) -> tuple[Array, dict[str, Array]]:
        """The gradients of `(net(x) * cotangent).sum()` for the input and for the parameters."""
        return derivatives.vjp(self, x, cotangent)

    def jacobian(self, x: ArrayLike) -> Array:
        """d output / d input for each row, with the output's axes before the input's."""
        return derivatives.jacobian(self, x)

    # Training

    def step(
        self, x: ArrayLike, y: ArrayLike, loss: Any = None, optimizer: Optimizer | None = None
    ) -> float:
        """One update on one batch. Gives the loss before it."""
        with self._lock:
            return stepping.step(self, x, y, loss, optimizer)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: Any = None,
        optimizer: Optimizer | None = None,
        epochs: int = 10,
        batch_size: int | None = 32,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        class_weight: dict[Any, float] | str | None = None,
        validation: Any = None,
        patience: int | None = None,
        metrics: Iterable[Metric] = (),
        callbacks: Iterable[Callback] = (),
        checkpoint: Path | None = None,
        init_bias: bool = True,
        precision: str | None = None,
        comm: Any = None,
        progress: bool = True,
    ) -> History:
        """Train, going on from where the last call stopped. docs/training.md has each option."""
        options = Options(
            epochs, batch_size, shuffle, sample_weight, class_weight, validation, patience,
            metrics, callbacks, checkpoint, init_bias, wants_bfloat16(precision, self.dtype),
            comm, progress,
        )  # fmt: skip
        with self._lock:
            try:
                return fit(self, x, y, loss, optimizer, options)
            finally:  # not sooner: a fit that refuses its data forgets their columns
                edge.hand_down_columns(self)

    # Looking, keeping and handing over. These modules are slow to import, and most runs need none.

    def summary(self, sample_shape: Shape | None = None) -> str:
        """A table of the layers, their output shapes and their parameter counts."""
        from canter.summary import summarize

        return summarize(self, sample_shape)

    def save(self, path: Path) -> None:
        """Write the network and all its training state to one safetensors file, atomically."""
        from canter.files.models import save

        save(self, path)

    def to_onnx(
        self, path: Path, sample_shape: Shape | None = None, *, input_dtype: DTypeLike | None = None
    ) -> None:
        """Write an ONNX model with a free batch axis."""
        from canter.interop.onnx import export

        export(self, path, sample_shape, input_dtype)

    def to_torch(self) -> Any:
        """The same network as a `torch.nn.Sequential`, with copies of the weights."""
        from canter.interop.torch import to_torch

        return to_torch(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"
