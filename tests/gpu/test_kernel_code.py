"""The machine code that Triton makes of the kernels. Compiling needs no GPU."""

import re

import pytest

from tests.gpu.rules import EveryFunction, EveryReduction
from unistep._engines.kernels import gpu as gpu_kernels
from unistep._engines.kernels import gpu_codegen
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("torch")


def sources(framework, optimizer, dtype):
    (task,) = core_of(optimizer.bind({"w": framework.weight([0], dtype)})).tasks()
    return [kernel.source for kernel in gpu_codegen.generate(task.program, dtype)]


def ptx(source, capability):
    kernel = gpu_kernels.compiled(source, capability)
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    return kernel.asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90])
def test_adamw_moves_16_bytes_at_a_time_and_rounds_exactly(framework, capability):
    optimizer = AdamW(grad_clip=ClipByGlobalNorm(1.0))
    norm, write = (ptx(source, capability) for source in sources(framework, optimizer, "float32"))
    assert "ld.global.v4" in norm
    assert write.count("ld.global.v4") * 3 == write.count("st.global.v4") * 4 > 0
    assert set(re.findall(r"\b(?:div|sqrt|rcp|fma)\.\S*f32", write)) == {"div.rn.f32", "sqrt.rn.f32"}
    assert not re.search(r"\.ftz|\batom\.|\.local", norm + write + ptx(gpu_codegen.combiner("norm"), capability))


@pytest.mark.parametrize(
    ("kind", "dtype", "capability"),
    [(EveryFunction, "bfloat16", 80), (EveryFunction, "float64", 90), (EveryReduction, "float16", 80)],
)
def test_every_operation_and_type_compiles(framework, kind, dtype, capability):
    for source in sources(framework, kind(on_nonfinite="ignore"), dtype):
        assert f".entry {source.name}" in ptx(source, capability)


def test_bfloat16_state_is_moved_in_vectors_and_rounded_without_a_division(framework):
    code = ptx(sources(framework, AdamW(state_dtype="bfloat16"), "float32")[-1], 90)
    assert len(re.findall(r"\bst\.global\.v[24]", code)) == 3
    assert not re.search(r"\b(div|rem)\.[su]\d|\.local", code)


@pytest.mark.parametrize(("operation", "capability"), [("sum", 80), ("max", 90)])
def test_the_other_combiners_compile(framework, operation, capability):
    assert f".entry unistep_combine_{operation}" in ptx(gpu_codegen.combiner(operation), capability)
