"""Compiles, without a GPU, each Triton kernel that a function launches.

    python -m tests.support.triton_compiler package.module:function [architecture ...]

The function calls ops on CPU tensors. Launches are recorded instead of run, so outputs hold
garbage. This needs its own process, because the tests otherwise run Triton's interpreter.
"""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)
_COUNTED = {
    "instructions": "",
    "loads": r"LDG\.E\.128",
    "stores": r"STG\.E\.128",
    "exponentials": r"MUFU\.EX2",
    "spills": r"\b(LDL|STL)\b",
}


def compile_launches(function, architectures=("90",)):
    """One record per distinct kernel variant and architecture, with registers and spills."""
    name = f"{function.__module__}:{function.__name__}"
    result = subprocess.run(
        [sys.executable, "-m", __name__, name, *architectures],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(result.stdout)


def _specialise(kernel, args, options, architecture):
    """The arguments of `triton.compile`, exactly as a launch would give them."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    is_amd = architecture.startswith("gfx")
    target = (
        GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture), 32)
    )
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, extra = bind(*args, **options)
    parsed, signature, constants, attributes = kernel._pack_args(
        backend, options, bound, specialization, extra
    )
    return ASTSource(kernel, signature, constants, attributes), target, parsed.__dict__


def _inner_loops(sass):
    """Counts of instructions in each innermost loop. Loads and stores are those of 128 bits."""
    code = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(sass)]
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), address) for address, text in code]
    loops = [(int(to[1], 16), end) for to, end in jumps if to and int(to[1], 16) < end]
    for start, end in loops:
        if not any(start <= other[0] and other[1] < end for other in loops):
            body = [text for address, text in code if start <= address <= end]
            yield {
                name: sum(bool(re.search(pattern, text)) for text in body)
                for name, pattern in _COUNTED.items()
            }


def _describe(compiled, architecture):
    import triton

    record = {"kernel": compiled.name, "architecture": architecture}
    if "amdgcn" in compiled.asm:
        spills = re.search(r"\.vgpr_spill_count:\s+(\d+)", compiled.asm["amdgcn"])
        return {**record, "spilled_bytes": 4 * int(spills[1]), "loops": []}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        sass = subprocess.check_output(command, text=True)
    return {
        **record,
        "registers": int(re.search(r"REG:(\d+)", sass)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", sass)[1]),
        "has_128_bit_loads": "LDG.E.128" in sass,
        "has_128_bit_stores": "STG.E.128" in sass,
        "has_float_atomics": bool(re.search(r"(atom|red)\.\S*\.b?f\d\d", compiled.asm["ptx"])),
        "has_assertions": "__assertfail" in compiled.asm["ptx"],
        "loops": list(_inner_loops(sass)),
    }


def _main(function_name, *architectures):
    import triton
    from triton.runtime.jit import JITFunction

    from robustops.kernels import use_backend
    from robustops.kernels.triton.launch import Launcher

    records, served, launch = {}, {}, Launcher.__call__

    def record(kernel, *args, grid, warmup, **options):
        for architecture in architectures:
            source, target, parsed = _specialise(kernel, args, options, architecture)
            key = source.hash(), options["num_warps"], architecture
            if key not in records:
                records[key] = _describe(triton.compile(source, target, parsed), architecture)
            # What lets a launcher keep its first kernel for every later call.
            if not architecture.startswith("gfx"):
                assert served.setdefault((launches[-1], architecture), key) == key, kernel

    def note_launcher(launcher, *arguments):
        launches.append(launcher)
        launch(launcher, *arguments)

    launches = []
    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(Launcher, "__call__", note_launcher),
        use_backend("triton"),
    ):
        pkgutil.resolve_name(function_name)()
    json.dump(list(records.values()), sys.stdout)


if __name__ == "__main__":
    _main(*sys.argv[1:])
