"""The kernels on other CPUs, and their cache."""

import numpy as np
import pytest

import torchnmt
from tests.support.builders import STORED_FILES
from tests.support.processes import run_python
from torchnmt.ops.cpu import jit

TRANSLATE = """
import sys, torchnmt
from torchnmt.ops.cpu import interpreter
translator = torchnmt.load(sys.argv[1], "cpu")
score = translator.translate(["The dog sees the cat."])[0].score
print(type(translator.engine.module).__name__, len(interpreter.run_search_steps.stats.cache_misses), score)
"""


@pytest.mark.skipif(not jit.IS_SUPPORTED, reason="needs a CPU with AVX2")
def test_kernels_match_with_avx2_alone_and_no_writable_cache(tmp_path):
    """Root can write anywhere, so the only cache directory that Numba may use is below a file."""
    (tmp_path / "file").touch()
    program = """
import sys, hypothesis, pytest
from torchnmt.ops.cpu import interpreter, jit
assert not jit.HAS_VNNI and interpreter.run_program.stats.cache_path is None
hypothesis.settings.register_profile("few", max_examples=15, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("few")
sys.exit(pytest.main(["-q", "--noconftest", "tests/torchnmt/ops/cpu/test_kernels.py"]))
"""
    output = run_python(
        "-c",
        program,
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx2,+fma,+f16c",
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
        NUMBA_CACHE_DIR=str(tmp_path / "file/cache"),
    )
    assert "passed" in output and "skipped" not in output


@pytest.mark.skipif(not jit.IS_SUPPORTED, reason="needs a CPU with AVX2")
def test_a_second_process_compiles_nothing_and_a_cpu_without_avx2_agrees():
    score = torchnmt.load(STORED_FILES / "model.pt", "cpu").translate(["The dog sees the cat."])[0].score
    cached = run_python("-c", TRANSLATE, STORED_FILES / "model.pt").split()
    assert cached == ["KernelModule", "0", str(score)]
    reference = run_python("-c", TRANSLATE, STORED_FILES / "model.pt", NUMBA_CPU_FEATURES="+sse2").split()
    assert reference[0] == "InferenceModule"
    np.testing.assert_allclose(float(reference[2]), score, rtol=1e-5)
