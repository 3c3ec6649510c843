"""Values, views, loops, the target processor and the JIT: all that knows LLVM."""
