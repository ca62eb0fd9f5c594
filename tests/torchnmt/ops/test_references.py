"""The operations in Torch, which TorchScript compiles: oneDNN's matmuls, top-k and paged attention."""

import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchnmt
from jaxnmt.data.demo_grammar import generate_demo_splits
from nmtcore.inference.search_options import SearchOptions
from tests.support.builders import (
    create_random_ids,
    create_random_weights,
    create_small_config,
    remove_padding,
)
from tests.support.engines import compile_to_bytes, load_script_engine
from tests.support.processes import run_python
from torchnmt.model.matmul import pack_matrix, project
from torchnmt.ops.paged_attention import build_kv_indices, compute_gathered_scores, compute_sparse_scores
from torchnmt.ops.top_k import top_k_in_blocks
from torchnmt.runtime import torchscript
from torchnmt.runtime.quantization import quantize_matrix


def pack_for_kernel(weight, scales, bias):
    """Pack without the float32 copy, so that inputs of few rows use the oneDNN kernel too."""
    return pack_matrix(weight, scales, bias)._replace(dense_weight=None)


def measure_matmul_error(precision):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(row_count, 256, generator=generator) for row_count in (13, 96))
    x = x * torch.logspace(-3, 3, 13)[:, None]
    bias = torch.full([96], 1e-3)
    expected = x @ weight.T + bias
    actual = project(x, pack_for_kernel(*quantize_matrix(weight, precision), bias))
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def measure_int8_overflow_error():
    """The error against exact sums for inputs at the ends of their range, where 16-bit sums overflow."""
    torch.manual_seed(0)
    errors = []
    for row_count, in_features, out_features in ((1, 256, 96), (13, 77, 33), (300, 512, 128)):
        signs = torch.randn(row_count, in_features).sign()
        random_weight = torch.randn(out_features, in_features)
        for weight in (random_weight, random_weight.sign(), random_weight.abs(), random_weight**5):
            values, scales = quantize_matrix(weight, "int8")
            for x in (signs, signs.abs()):
                expected = (x.long() @ values.long().T) * scales
                actual = project(x, pack_for_kernel(values, scales, None))
                errors.append((actual - expected).norm() / expected.norm())
    return max(errors).item()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bf16", 5e-3), ("int8", 1.5e-2)])
def test_each_row_is_accurate_regardless_of_other_rows_magnitudes(precision, tolerance):
    assert measure_matmul_error(precision) < tolerance


@pytest.mark.parametrize("torch_isa", ["avx2", "native"])
def test_int8_without_vnni_is_as_accurate(torch_isa):
    program = """
from tests.torchnmt.ops.test_references import measure_int8_overflow_error, measure_matmul_error
print(measure_matmul_error("int8"), measure_int8_overflow_error())
"""
    environment = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    if torch_isa == "avx2":
        environment["ATEN_CPU_CAPABILITY"] = "avx2"
    typical_error, overflow_error = map(float, run_python("-c", program, **environment).split())
    assert typical_error <= measure_matmul_error("int8") * 1.001
    assert max(overflow_error, measure_int8_overflow_error()) < 1e-5


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0), ("float32", 1e-3)])
def test_dense_fast_path_matches_the_packed_kernel(precision, tolerance):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(64, 512), torch.randn(96, 512), torch.randn(96)
    x[0], weight[0] = 1, 1  # The largest sum.
    matrix = pack_matrix(*quantize_matrix(weight, precision), bias)
    torch.testing.assert_close(project(x[:3], matrix), project(x, matrix)[:3], rtol=0, atol=tolerance)


def export_to_bytes(config, precision):
    return compile_to_bytes(config, create_random_weights(config), precision)


@pytest.fixture(scope="module")
def wide_config():
    return create_small_config(size=3000, width=256, feed_forward_width=512, heads=4, output_bias=True)


@pytest.fixture(scope="module")
def int8_file(wide_config):
    return export_to_bytes(wide_config, "int8")


def test_an_int8_file_is_under_30_percent_of_a_float32_one(wide_config, int8_file):
    assert len(int8_file) < 0.3 * len(export_to_bytes(wide_config, "float32"))


@pytest.mark.parametrize("options", [{}, {"beam": 4, "n_best": 4}, {"beam": 1}], ids=str)
def test_int8_search_is_batch_invariant(int8_file, options):
    engine = load_script_engine(int8_file)
    search_options = SearchOptions(**options, max_length_ratio=0, max_length_extra=20)
    lengths = [100, 1, 3, 3, 9, 15, 16, 17, 33]
    source = create_random_ids(lengths, size=3000)
    ids, scores = engine.search(source, search_options)
    for row, length in enumerate(lengths):
        single_ids, single_scores = engine.search(source[row : row + 1, :length], search_options)
        assert remove_padding(single_ids[0]) == remove_padding(ids[row])
        np.testing.assert_allclose(single_scores[0], scores[row], rtol=1e-6)


def test_a_build_without_onednn_exports_a_file_that_needs_none(demo_model, tmp_path):
    program = """
import pathlib, sys, torch
torch.backends.mkldnn.is_available = lambda: False
from torchnmt.export.exporter import export_torchscript
print(export_torchscript(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), "int8").drift.top1_agreement)
"""
    assert float(run_python("-c", program, demo_model, tmp_path / "m.pt")) > 0.9
    with zipfile.ZipFile(tmp_path / "m.pt") as archive:
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    assert b"torch.linear" in code and b"ops.mkldnn" not in code and b"ops.onednn" not in code


def test_a_loaded_file_can_be_saved_again(int8_file):
    engine = load_script_engine(int8_file)
    buffer = io.BytesIO()
    source = create_random_ids([5], size=3000)
    torchscript.save(engine.module, buffer)
    np.testing.assert_array_equal(
        load_script_engine(buffer.getvalue()).score(source, source), engine.score(source, source)
    )


@pytest.mark.parametrize("flag", ["--int8", "--bf16"])
def test_quantized_export_preserves_translations(command, demo_model, demo_export, tmp_path, flag):
    result = command("torchnmt", "export", demo_model, "--out", tmp_path / "m.pt", flag).assert_success()
    assert "Parity with JAX holds" in result.err and "Drift from float32" in result.err
    sources = [source for source, _ in generate_demo_splits()["test"]]
    float32_results, quantized_results = (
        torchnmt.load(path).translate(sources) for path in (demo_export, tmp_path / "m.pt")
    )
    equal_count = sum(
        left.text == right.text for left, right in zip(float32_results, quantized_results, strict=True)
    )
    assert equal_count >= 0.98 * len(sources)
    assert [result.score for result in float32_results] != [result.score for result in quantized_results]


@given(length=st.integers(1, 6000), k=st.integers(1, 10), distinct_count=st.sampled_from([3, 500, 10**6]))
def test_top_k_in_blocks_equals_a_stable_sort(length, k, distinct_count):
    generator = torch.Generator().manual_seed(length)
    values = torch.randint(distinct_count, (3, length), generator=generator).float()
    sorted_result = values.sort(stable=True, descending=True)
    for actual, expected in zip(top_k_in_blocks(values, k), sorted_result, strict=True):
        assert torch.equal(actual, expected[:, :k])


@given(
    entry_count=st.integers(20, 50),
    row_count=st.integers(1, 5),
    key_count=st.integers(1, 40),
    heads=st.integers(1, 3),
)
def test_sparse_scores_match_gathered_scores(entry_count, row_count, key_count, heads):
    torch.manual_seed(0)
    keys, queries = torch.randn(entry_count * 2 * heads, 8), torch.randn(row_count * heads, 8)
    kv_indices = build_kv_indices(
        torch.randint(entry_count, (row_count, key_count)), heads, entry_count, torch.randn(heads, key_count)
    )
    torch.testing.assert_close(
        compute_sparse_scores(queries, keys, kv_indices, 0.5),
        compute_gathered_scores(queries, keys, kv_indices, 0.5),
    )
