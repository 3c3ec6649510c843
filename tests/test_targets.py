"""Code for every processor compiles on any host, and needs no symbol from outside itself.

A call to a missing symbol would end the user's process, so it has to be caught here.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import canter as ct
from canter.codegen import target as targets
from canter.codegen.jit import Module
from canter.kernels import exchange
from canter.kernels.driver import Waiting
from canter.kernels.pool import emit_runtime
from canter.lowering.lower import lower_graph
from canter.lowering.schedule import schedule
from canter.runtime import compiler, native, plans
from canter.runtime.plans import Plan, signature

X86 = targets.Target("x86_64-unknown-linux-gnu", "haswell", "", 32, 16)
TARGETS = targets.runnable() | {
    "aarch64": targets.AARCH64,
    "macos": replace(targets.AARCH64, triple="arm64-apple-darwin"),
    "windows": replace(X86, triple="x86_64-pc-windows-msvc"),
}

STACK_PROBE = "__chkstk"
"""Windows requires this call for frames above a page, and has it in every process (ntdll)."""


def outside_symbols(assembly):
    called = re.findall(r"^\s+(?:callq?|jmp|bl|b)\s+([A-Za-z_]\w*)", assembly, re.MULTILINE)
    loaded = re.findall(r"(\w+)@GOT", assembly) + re.findall(r":got:(\w+)", assembly)
    loaded += re.findall(r"movabsq\s+\$([A-Za-z_]\w*),", assembly)
    return {*called, *loaded} - {STACK_PROBE, *re.findall(r"^(\w+):", assembly, re.MULTILINE)}


def every_activator():
    activators = *ct.activators.values(), ct.gelu("none")
    net = ct.Network(ct.Dense(5, 5), *activators, ct.Dense(5, 5), ct.softmax)
    return net, np.ones((16, 5), np.float16), np.ones(16, np.float32), ct.cross_entropy


def images():
    net = ct.Network(
        ct.Standardize(100, 50),
        ct.Conv((3, 3), 16, 16, ct.relu, padding=1),
        ct.BatchNorm(16),
        ct.MaxPool((2, 2)),
        ct.MeanPool((2, 2), stride=1),
        ct.Flatten(),
        ct.Dropout(0.5),
        ct.Dense(144, 2, ct.exp),
    )
    return net, np.ones((16, 16, 8, 8), np.uint8), np.ones((16, 2), ">i8"), ct.poisson


def one_row_in_float64():
    layers = ct.Embedding(9, 4), ct.Flatten(), ct.LayerNorm(8), ct.gcu, ct.Dense(8, 1, ct.softplus)
    return ct.Network(*layers, dtype=np.float64), np.ones((1, 2)), np.ones(1, np.uint64), ct.hinge


def sparse_rows():
    x, shift = scipy.sparse.eye_array(600, 200, dtype=np.uint64), np.arange(200) == 7
    layers = ct.Standardize(shift, 2), ct.Concat(ct.Dense(200, 3), ct.Dense(200, 20))
    return ct.Network(*layers), x, np.ones(600), ct.cross_entropy


class Intercepted(Exception):
    """Carries what `Plan.of` was given."""


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("make", [every_activator, images, one_row_in_float64, sparse_rows])
def test_a_training_program_is_self_contained(make, name, monkeypatch):
    def intercept(*arguments):
        raise Intercepted(*arguments)

    net, x, y, loss = make()
    monkeypatch.setattr(Plan, "of", intercept)
    monkeypatch.setattr(plans, "_plans", {})
    with pytest.raises(Intercepted) as caught:
        net.step(x, y, loss, ct.Adam(clip_norm=1))
    entries = schedule(lower_graph(*caught.value.args, TARGETS[name]), TARGETS[name])
    signatures = dict.fromkeys(signature(entry.task) for entry in entries)
    assembly = compiler.emit(signatures, TARGETS[name]).assembly()
    assert f"kernel{len(signatures) - 1}:" in assembly
    assert not outside_symbols(assembly)


@pytest.mark.parametrize("name", TARGETS)
def test_the_runtime_is_self_contained(name):
    module = Module(TARGETS[name])
    emit_runtime(module, native.host(seats=4096))
    assembly = module.assembly()
    assert "enter:" in assembly
    assert not outside_symbols(assembly)


@pytest.mark.parametrize("name", TARGETS)
def test_a_call_to_the_maths_library_would_be_seen(name):
    module = Module(TARGETS[name])
    kernel = module.kernel("kernel", 1)
    memory = kernel.view(kernel.arguments[0])
    memory[0] = memory[0].to(np.dtype(np.float64)).call("sin").to(np.dtype(np.int64))
    kernel.finish()
    assert {symbol.lstrip("_") for symbol in outside_symbols(module.assembly())} == {"sin"}


@pytest.mark.parametrize("name", TARGETS)
def test_the_sums_over_processes_are_self_contained(name):
    module, dtype = Module(TARGETS[name]), np.dtype(np.float32)
    exchange.emit_join(module, dtype)
    exchange.emit_add(module, dtype, 3, Waiting(4096))
    assert not outside_symbols(module.assembly())
