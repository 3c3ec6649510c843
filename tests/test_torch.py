"""PyTorch computes what canter does, and canter what PyTorch does."""

import copy
import pickle

import numpy as np
import pytest
from export_cases import (
    ACTIVATORS,
    CASES,
    LAYER_CASES,
    RUNS,
    assert_close,
    assert_reproduces,
    solved,
)

import canter as ct

torch = pytest.importorskip("torch")
nn = torch.nn


def as_function(module):
    return lambda x: module(torch.from_numpy(x)).detach().numpy()


def kinds(module):
    return [type(child).__name__ for child in module]


# To PyTorch


@pytest.mark.parametrize(("name", "layout", "dtype"), RUNS)
def test_outputs_and_the_way_back(name, layout, dtype):
    net, x, y = solved(name, layout, dtype)
    module = net.to_torch()
    assert type(module) is nn.Sequential
    assert_reproduces(as_function(module), net, x, y)
    back = ct.from_torch(module, dtype=dtype)
    assert back.layout == layout
    assert_close(back(x), y)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name != "merged batch" and "indices" not in name]
)
def test_gradients(name):
    net, x, y = solved(name, "WHCB" if name in LAYER_CASES else "BCHW", "float64")
    x = x.copy()
    if name in ACTIVATORS:  # the branches that are not taken are infinite or NaN here
        x[0] = [[800, -800, np.pi], [-np.pi, 1e-300, -1e-300]]
        x = np.minimum(x, 30) if name == "exp" else x
    module, given = net.to_torch(), torch.tensor(x, requires_grad=True)
    cotangent = np.random.default_rng(1).normal(size=y.shape)
    module(given).backward(torch.from_numpy(cotangent))
    for_input, for_weights = net.vjp(x, cotangent)
    np.testing.assert_allclose(given.grad, for_input, rtol=1e-6, atol=1e-9)
    found = sorted(float(weight.grad.norm()) for weight in module.parameters())
    np.testing.assert_allclose(found, sorted(map(np.linalg.norm, for_weights.values())), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dense", "Linear ReLU Dropout Linear"),
        ("conv", "Conv2d ELU"),
        ("pools", "MaxPool2d AvgPool2d"),
        (
            "signal",
            "ZeroPad1d Conv1d ReLU MaxPool1d BatchNorm1d AvgPool1d AdaptiveAvgPool1d Flatten",
        ),
        ("lenet", "CanterLayer BatchNorm2d PReLU Conv2d ReLU MaxPool2d Flatten Linear Softmax"),
    ],
)
def test_native_modules_are_used(name, expected):
    assert kinds(solved(name)[0].to_torch()) == expected.split()


class Amplified(ct.Network):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("layout", ["BCHW", "WHCB"])
def test_a_subclass_of_network_keeps_its_own_forward(layout):
    net, x = Amplified(ct.Dense(2, 2, set_w=np.ones), layout=layout), np.ones((2, 2), np.float32)
    assert as_function(net.to_torch())(x).tolist() == net(x).tolist() == [[4, 4], [4, 4]]


class Means(ct.Layer):
    def forward(self, x):
        return x.mean((1, 2))


def test_a_shortcut_may_change_the_number_of_axes():
    joined = ct.Residual(Means(), shortcut=ct.GlobalMeanPool())
    net = ct.Network(ct.Conv((1, 1), 1, 2), joined, ct.BatchNorm(2))
    x = np.ones((3, 1, 4, 4), np.float32)
    assert_close(as_function(net.to_torch())(x), net(x))


def test_weights_are_copies():
    net = ct.Network(ct.Dense(2, 1, set_w=[[1, 2]]))
    module = net.to_torch()
    back = ct.from_torch(module)
    nn.init.zeros_(module[0].weight)
    assert net[0].weight.tolist() == back[0].weight.tolist() == [[1, 2]]


def test_the_callers_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    solved("lenet")[0].to_torch()
    assert torch.equal(torch.get_rng_state(), before)


class Normalized(ct.Layer):
    def build(self):
        self.inner = ct.BatchNorm(3, ct.dsu)

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make", [lambda: ct.BatchNorm(3), Normalized], ids=["native", "traced"])
def test_training_goes_the_same_way(make, frozen):
    net = ct.Network(ct.Dense(2, 3, ct.gelu), make(), ct.Dense(3, 1), seed=0, dtype="float64")
    net[1].trainable = not frozen
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 2)), rng.normal(size=(8, 1))
    module = net.to_torch().train()
    ours, theirs = ct.Descent(0.1), torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        net.step(x, y, ct.mse, ours)
        theirs.zero_grad()
        nn.functional.mse_loss(module(torch.tensor(x)), torch.tensor(y)).backward()
        theirs.step()
    assert_close(as_function(module.eval())(x), net(x))
    assert_close(ct.from_torch(module)(x), net(x))


class Dropping(ct.Layer):
    def forward(self, x):
        return ct.Dropout(0.5)(x)


def test_a_users_random_layer_draws_only_in_training():
    module, x = ct.Network(Dropping()).to_torch(), torch.ones(100, 2)
    assert module(x).unique().tolist() == [1]
    assert module.train()(x).unique().tolist() == [0, 2]


def test_frozen_layers_stay_frozen_both_ways():
    net = ct.Network(ct.Dense(3, 3), ct.Residual(ct.Dense(3, 3), Normalized()), ct.Dense(3, 1))
    net[1].trainable = False
    module = net.to_torch()
    assert [p.requires_grad for p in module.parameters()] == [True] * 2 + [False] * 4 + [True] * 2
    assert list(ct.from_torch(module).state(True)) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert ct.dsu.trainable  # every network shares this object


def test_a_module_can_be_copied_and_cast():
    net, x, y = solved("user's layer")
    module = net.to_torch()
    module(torch.from_numpy(x))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(as_function(twin)(x), y)
    assert_close(as_function(module.double())(x.astype(np.float64)).astype(np.float32), y)


def test_timestamps_survive():
    module = ct.Network(ct.Columns([1]), ct.Standardize(1.7e9, 10)).to_torch()
    assert_close(as_function(module)(np.array([[0, 1.7e9 + 1]])), np.float32([[0.1]]))


@pytest.mark.parametrize("index", [1.5, -0.5, -1, 5, np.nan])
def test_a_bad_index_is_refused(index):
    with pytest.raises(IndexError):
        solved("indices embedded")[0].to_torch()(torch.tensor([[0, index]]))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([], "no layers"),
        ([ct.Dense(None, 2)], "no weights yet"),
        ([ct.Standardize()], "no statistics yet"),
        ([ct.Flatten(keep_batch=False), ct.Dense(2, 1)], "keep_batch"),
    ],
)
def test_an_incomplete_network_is_refused(layers, cause):
    with pytest.raises(ValueError, match=cause):
        ct.Network(*layers).to_torch()


# From PyTorch


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 4), nn.ReLU(inplace=True))


IMAGE, SIGNAL = (4, 8, 7), (4, 8)
MODULES = [
    ((5,), [Block(), nn.BatchNorm1d(4, 0.1), nn.Dropout(), nn.Linear(4, 3, False), nn.Softmax(-1)]),
    (IMAGE, [nn.Conv2d(4, 6, (3, 2), (2, 1), (0, 1), (1, 2), 2), nn.BatchNorm2d(6), nn.PReLU()]),
    (IMAGE, [nn.ZeroPad2d((1, 2, 0, 3)), nn.Conv2d(4, 2, 3, padding=(1, 0)), nn.Softmax(1)]),
    (IMAGE, [nn.Conv2d(4, 2, (3, 5), padding="same"), nn.AdaptiveAvgPool2d((1, 1))]),
    (SIGNAL, [nn.Conv1d(4, 2, 3, padding="valid", padding_mode="reflect"), nn.AvgPool1d(2)]),
    (IMAGE, [nn.MaxPool2d((3, 2), 2, ceil_mode=True)]),
    (IMAGE, [nn.AvgPool2d(3, (2, 3), ceil_mode=True)]),
    (SIGNAL, [nn.AvgPool1d(3, 2, 1, ceil_mode=True, count_include_pad=False)]),
    (SIGNAL, [nn.MaxPool1d(3, 2, 1), nn.LayerNorm(4), nn.LayerNorm((4, 4), 0.1, False)]),
    (SIGNAL, [nn.Flatten(), nn.Unflatten(-1, (2, -1)), nn.AdaptiveAvgPool1d(1), nn.RReLU()]),
    ((5,), [nn.Hardshrink(0.4), nn.Hardtanh(-2, 3), nn.Threshold(-1, 2), nn.Softplus(2, 3)]),
]


@pytest.mark.parametrize("layout", ["BCHW", "WHCB"])
@pytest.mark.parametrize(("shape", "children"), MODULES)
def test_imported_outputs(shape, children, layout, tmp_path):
    module, rng = nn.Sequential(*children).double().eval(), np.random.default_rng(0)
    for tensor in module.state_dict().values():
        tensor.copy_(torch.tensor(rng.uniform(0.1, 1, tensor.shape)))
    x = rng.normal(0, 2, (37, *shape))
    turn = np.transpose if layout == "WHCB" else np.asarray
    ct.from_torch(module, layout=layout, dtype="float64").save(tmp_path / "net")
    assert_close(turn(ct.load(tmp_path / "net")(turn(x))), as_function(module)(x))


def test_parameters_have_the_keys_of_the_state_dict():
    module = nn.Sequential(Block(), nn.Tanh(), nn.Linear(4, 1))
    net = ct.from_torch(module, seed=3)
    np.testing.assert_equal(
        net.parameters(), {k: v.numpy() for k, v in module.state_dict().items()}
    )
    assert (net.dtype, net.seed) == (np.float32, 3)
    assert ct.from_torch(module.double()).dtype == np.float64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_lone_module_of_short_floats(dtype):
    module = nn.Linear(2, 1, dtype=dtype)
    assert ct.from_torch(module)[0].weight.tolist() == module.weight.tolist()


def test_an_imported_bias_is_not_started_again():
    module = nn.Linear(1, 1)
    nn.init.zeros_(module.bias)
    net = ct.from_torch(module)
    net.fit([1, 2], [50, 50], loss=ct.mse, optimizer=ct.Descent(1e-9), epochs=1, progress=False)
    assert abs(net[0].bias[0]) < 1e-5


def test_what_is_shared_stays_shared(tmp_path):
    twice, tied = nn.Linear(2, 2), nn.Linear(2, 2)
    tied.weight = twice.weight
    net = ct.from_torch(nn.Sequential(twice, nn.Tanh(), twice, tied))
    assert net[0] is net[2]
    assert list(net.parameters()) == ["0.weight", "0.bias", "3.bias"]
    assert len(list(net.to_torch().parameters())) == 3
    net.save(tmp_path / "net")
    loaded = ct.load(tmp_path / "net")
    assert np.shares_memory(loaded[0].weight, loaded[3].weight)


def test_layer_norm_without_weights_learns_none():
    assert not ct.from_torch(nn.LayerNorm(3, elementwise_affine=False)).state(trainable=True)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Skipping(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def changed(module, change):
    change(module)
    return module


REFUSED = [
    (nn.LSTM(2, 2), "LSTM.*no such layer"),
    (nn.Dropout2d(), "Dropout2d.*no such layer"),
    (nn.LogSoftmax(1), "LogSoftmax.*train with cross_entropy"),
    (nn.ModuleDict({"inner": nn.ReLU()}), "ModuleDict.*put them in nn.Sequential"),
    (nn.Conv3d(1, 1, 1), "Conv3d.*no such layer"),
    (Doubled(2, 2), "Doubled.*overrides forward"),
    (Skipping(nn.ReLU()), "Skipping.*overrides forward"),
    (changed(nn.ReLU(), lambda m: setattr(m, "forward", abs)), "overrides forward"),
    (changed(nn.ReLU(), lambda m: m.register_forward_hook(print)), "hooks"),
    (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "parametrizations"),
    (nn.LazyLinear(2), "LazyLinear.*no weights yet"),
    (nn.Linear(2, 2, device="meta"), "not real numbers"),
    (nn.Linear(2, 2, dtype=torch.complex64), "not real numbers"),
    (changed(nn.Linear(2, 2), lambda m: m.bias.requires_grad_(False)), "requires_grad"),
    (nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular"), "no padding_mode='circular'"),
    (nn.Conv1d(1, 1, 3, padding="same", padding_mode="reflect"), "no padding_mode='reflect'"),
    (nn.ZeroPad2d(1), "ZeroPad2d.*right before Conv"),
    (nn.Sequential(nn.ConstantPad1d(1, 5.0), nn.Conv1d(1, 1, 1)), "cannot join ConstantPad1d"),
    (nn.Sequential(nn.ZeroPad1d(-1), nn.Conv1d(1, 1, 1)), "cannot join ZeroPad1d"),
    (nn.MaxPool2d(2, dilation=2), "no dilation=2"),
    (nn.MaxPool2d(2, return_indices=True), "no return_indices=True"),
    (nn.MaxPool1d(2, padding=1, ceil_mode=True), "no ceil_mode=True"),
    (nn.AvgPool2d(3, padding=1), "no count_include_pad=True"),
    (nn.AvgPool2d(3, divisor_override=2), "no divisor_override=2"),
    (nn.AdaptiveAvgPool2d(2), "no output_size=2"),
    (nn.BatchNorm1d(2, affine=False), "no affine=False"),
    (nn.BatchNorm1d(2, track_running_stats=False), "no track_running_stats=False"),
    (nn.BatchNorm1d(2, momentum=None), "no momentum=None"),
    (nn.LayerNorm(2, bias=False), "no bias=False"),
    (nn.Embedding(3, 2, padding_idx=0), "no padding_idx=0"),
    (nn.Embedding(3, 2, max_norm=1), "no max_norm=1"),
    (nn.PReLU(3), "no num_parameters=3"),
    (nn.Softmax(0), "no dim=0"),
    (nn.Sequential(nn.Conv1d(1, 1, 1), nn.Softmax(-1)), "no dim=-1"),
    (nn.Sequential(nn.Conv1d(1, 1, 1), nn.Linear(1, 1)), r"Linear.* at 1\.1: .*2 axes"),
    (nn.Flatten(2), "no start_dim=2"),
    (nn.Flatten(1, 2), "no end_dim=2"),
    (nn.Unflatten(1, (2, -1)), "flat samples"),
]


@pytest.mark.parametrize(("module", "cause"), REFUSED)
def test_what_canter_cannot_express_is_refused_by_name(module, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        ct.from_torch(nn.Sequential(nn.Identity(), module))
    assert " at 1" in str(refusal.value)


@pytest.mark.parametrize("before", [[], [nn.ReLU()]])
@pytest.mark.parametrize("shape", [(6, 1), (6, 1, 1), (3, 2)])
def test_an_early_unflatten_refuses_further_axes_when_the_data_shows_them(before, shape, tmp_path):
    module = nn.Sequential(*before, nn.Unflatten(1, (2, 3)), nn.Softmax(-2))
    ct.from_torch(module).save(tmp_path / "net")
    net, x = ct.load(tmp_path / "net"), np.arange(12, dtype=np.float32).reshape(2, 6)
    assert_close(net(x), as_function(module)(x))
    with pytest.raises(ValueError, match=r"Reshape\(2, 3, flat=True\).*expected flat samples"):
        net(x.reshape(2, *shape))


def test_a_batch_that_is_merged_before_the_end_is_refused_in_pytorchs_words():
    with pytest.raises(ValueError, match=r"Cannot import Flatten\(start_dim=0\)"):
        ct.from_torch(nn.Sequential(nn.Linear(2, 1), nn.Flatten(0), nn.Sigmoid()))


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match="OrderedDict"):
        ct.from_torch(nn.Linear(1, 1).state_dict())
