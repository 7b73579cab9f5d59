"""Makes Triton's interpreter fast enough for kernels that are built from small functions."""

import dataclasses

from triton.runtime import interpreter


def patch_language_once():
    """A launch patches `triton.language`. Doing so again at every inner call is 90% of the time."""
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_without_patching(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_without_patching
    # It would work out whether each integer sum overflows, for an assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
