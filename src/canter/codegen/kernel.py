"""One native function in the making: constants, loops, branches and calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from canter.codegen.target import Target
from canter.codegen.values import (
    INT32,
    INT64,
    DType,
    Integer,
    Value,
    llvm_constant,
    llvm_integers,
    llvm_type,
)
from canter.codegen.views import POINTER, View
from canter.memory import CACHE_LINE

_WORD = llvm_type(INT64)


class Kernel:
    """A function from 64-bit words (numbers or addresses) to one such word.

    Python's `for` and `if` act while generating; `loop`, `fold` and `when` act at run time.
    """

    def __init__(self, module: Any, name: str, arity: int, target: Target) -> None:
        self.target = target
        self.function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * arity), name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.arguments = [Value(self, argument, INT64) for argument in self.function.args]

    def constant(self, number: float, dtype: DType, width: int = 0) -> Value:
        return Value(self, llvm_constant(number, dtype, width), dtype, width)

    def value(self, number: Value | float, dtype: DType = INT64) -> Value:
        return number if isinstance(number, Value) else self.constant(number, dtype)

    def integers(self, numbers: Iterable[int], dtype: DType = INT32) -> Value:
        lanes = tuple(numbers)
        return Value(self, llvm_integers(lanes, dtype), dtype, len(lanes))

    def view(self, address: Value, dtype: DType = INT64) -> View:
        return View(self, self.builder.inttoptr(address.ir, POINTER), dtype)

    def stack(self, size: int, dtype: DType = INT64) -> View:
        """Memory that lasts for this call."""
        slot = self._entry.alloca(ir.ArrayType(llvm_type(dtype), size))
        slot.align, slot.type = CACHE_LINE, POINTER
        return View(self, slot, dtype)

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
        with self._loop(start, stop, step, []) as (index, _):
            yield index

    def fold(
        self,
        count: Integer,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
        positive: bool = False,
    ) -> list[Value]:
        """`state = body(index, state)` for each index below `count`, with state in registers.

        Where `count` is known to be `positive`, LLVM needs fewer of them.
        """
        state = list(initial)
        with self._loop(0, count, 1, state, positive) as (index, carried):
            state[:] = body(index, carried)
        return state

    @contextmanager
    def _loop(
        self,
        start: Integer,
        stop: Integer,
        step: Integer,
        state: list[Value],
        certain: bool = False,
    ) -> Iterator[tuple[Value, list[Value]]]:
        """`state` holds the first values, then what the body leaves, and at last the results."""
        builder, before, initial = self.builder, self.builder.block, [self.value(start), *state]
        body, after = builder.append_basic_block(), builder.append_basic_block()
        certain |= isinstance(start, int) and isinstance(stop, int) and start < stop
        if certain:
            builder.branch(body)
        else:
            builder.cbranch((initial[0] < stop).ir, body, after)
        builder.position_at_end(body)
        carried = [self._merge((value, before)) for value in initial]
        yield carried[0], carried[1:]
        following, last = carried[0] + step, builder.block
        for phi, value in zip(carried, [following, *state]):
            phi.ir.add_incoming(value.ir, last)
        builder.cbranch((following < stop).ir, body, after)
        builder.position_at_end(after)
        if not certain:
            state[:] = [self._merge((a, before), (b, last)) for a, b in zip(initial[1:], state)]

    @contextmanager
    def repeat(self, until: Callable[[Value], Value]) -> Iterator[Value]:
        """Run the block until `until(turns so far)` holds, which may be at once."""
        builder, before = self.builder, self.builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        turns = self._merge((self.value(0), before))
        builder.cbranch(until(turns).ir, after, body)
        builder.position_at_end(body)
        yield turns
        turns.ir.add_incoming((turns + 1).ir, builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def _merge(self, *sources: tuple[Value, Any]) -> Value:
        phi = self.builder.phi(sources[0][0].ir.type)
        for value, block in sources:
            phi.add_incoming(value.ir, block)
        return sources[0][0].like(phi)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)

    def either(self, condition: Value) -> Any:
        """Gives two context managers: for the case that `condition` holds, and for the other."""
        return self.builder.if_else(condition.ir)

    def finish(self, result: Integer = 0) -> None:
        """Return from the function."""
        self.builder.ret(self.value(result).ir)

    def call(self, callee: "Kernel | Value", *arguments: Integer) -> Value:
        """Call another kernel, or the C function at an address."""
        words = [self.value(argument).ir for argument in arguments]
        if isinstance(callee, Kernel):
            return Value(self, self.builder.call(callee.function, words), INT64)
        signature = ir.FunctionType(_WORD, [_WORD] * len(words))
        function = self.builder.inttoptr(callee.ir, signature.as_pointer())
        return Value(self, self.builder.call(function, words), INT64)

    def intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        module = self.function.module
        if name not in module.globals:
            types = [argument.type for argument in arguments]
            ir.Function(module, ir.FunctionType(result or ir.VoidType(), types), name)
        return self.builder.call(module.globals[name], arguments)
