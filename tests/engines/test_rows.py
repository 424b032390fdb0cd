"""Batching is refused where a row's answer depends on the batch that it is in."""

import numpy as np
import pytest

from inferstream.local.models import minilm_onnx, resnet_onnx
from tests.engines.kit import build, refusal, save

CPU = "--cpu", "--max-batch"
RANDOM = np.random.default_rng(0)


def rowwise(path, body, **weights):
    return save(path, f"(float[n,4] x) => (float[n,4] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("target", ["--cpu", "--rtx"])
@pytest.mark.parametrize(
    "body",
    [
        "mean = ReduceMean<axes=[0]>(x) y = Sub(x, mean)",
        "y = Softmax<axis=0>(x)",
        "most = ReduceMax(x) y = Div(x, most)",
        "axis = Constant<value=int64 {0}>() y = CumSum(x, axis)",
        "shape = Shape(x) turned = Transpose(x) y = Reshape(turned, shape)",
        "size = Size(x) count = Cast<to=1>(size) y = Div(x, count)",
        "most = ReduceMax(x) least = Constant<value=float {100}>() scale = Max(most, least) y = Div(x, scale)",
        "mean = ReduceMean<axes=[0]>(x) little = Mul(mean, hundredth) y = Add(x, little)",
    ],
)
def test_rows_that_affect_each_other(model, repository, target, body):
    line = refusal(rowwise(model, body, hundredth=0.01), repository, target, "--max-batch", 8)
    assert "'y'" in line
    assert "leave out --max-batch" in line


def test_rows_of_integers_that_affect_each_other(model, repository):
    graph = "(int64[n,9] ids) => (int64[n,9] y) { most = ReduceMax<axes=[0]>(ids) y = Add(ids, most) }"
    assert "leave out --max-batch" in refusal(save(model, graph), repository, *CPU, 8)


def test_dynamic_quantisation_is_named(model, repository):
    rowwise(model, "q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)")
    assert "dynamic quantisation" in refusal(model, repository, *CPU, 8)


def test_such_a_model_builds_for_one_row_or_unchecked(model, repository):
    rowwise(model, "y = Softmax<axis=0>(x)")
    build(model, repository, *CPU, 1)
    build(model, repository, *CPU, 8, "--no-verify")
    assert "leave out --max-batch" in refusal(model, repository, *CPU, 8), "an unchecked build is not up to date"


def detector(path, rows, threshold):
    """Like an export whose loop over the batch was unrolled for `rows`. On noise no score reaches the threshold."""
    graph = f"""(float[n,6] x) => (float[n,6] y) {{
        scores = Mul(x, faint)
        {threshold}
        found = Where(likely, x, zero)
        start = Constant<value=int64[1] {{0}}>()
        end = Constant<value=int64[1] {{{rows}}}>()
        last = Constant<value=int64[1] {{1000000}}>()
        handled = Slice(found, start, end, start)
        others = Slice(found, end, last, start)
        nothing = Mul(others, zero)
        y = Concat<axis=0>(handled, nothing)
    }}"""
    return save(path, graph, faint=1e-3, zero=0, least=0.25)


@pytest.mark.parametrize(
    "threshold",
    [
        "likely = Greater(scores, least)",
        "limit = Constant<value=double {0.25}>() cast = Cast<to=1>(limit) likely = LessOrEqual(cast, scores)",
    ],
)
@pytest.mark.parametrize("rows", [1, 16])
def test_a_detector_that_handles_only_the_batch_of_its_export(model, repository, rows, threshold):
    line = refusal(detector(model, rows, threshold), repository, *CPU, rows + 1)
    assert f"row {rows + 1} of {rows + 1}" in line
    build(model, repository, *CPU, rows)


def test_objects_that_are_listed_without_their_rows(model, repository):
    graph = """(float[n,5,4] boxes, float[n,1,5] x) => (int64[n,3] y) {
        scores = Mul(x, faint)
        most = Constant<value=int64[1] {5}>()
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    save(model, graph, faint=1e-3, overlap=[0.5], least=[0.25])
    assert "one row for each row" in refusal(model, repository, *CPU, 8)


def test_a_graph_that_fails_on_a_batch(model, repository):
    graph = """(float[n,4] x) => (float[n,4] y) {
        one = Constant<value=int64[2] {1, 4}>()
        row = Reshape(x, one)
        y = Add(x, row)
    }"""
    assert "fails on a batch" in refusal(save(model, graph), repository, *CPU, 8)


@pytest.mark.parametrize(
    "body", ["y = RandomUniformLike(x)", "far = Constant<value=int64[4] {9, 9, 9, 9}>() y = Gather<axis=1>(x, far)"]
)
def test_a_graph_that_cannot_be_checked_is_not_passed(model, repository, body):
    assert "--no-verify" in refusal(rowwise(model, body), repository, *CPU, 8)


def test_lengths_and_texts_need_no_special_values(model, repository):
    graph = """(float[n,4] x, int64[n,4] count, string[n,1] text) => (int64[n,4] y, string[n,1] same) {
        whole = Cast<to=7>(x)
        y = Div(whole, count)
        same = Identity(text)
    }"""
    build(save(model, graph), repository, *CPU, 8)


@pytest.mark.parametrize("classes", [2, 3, 300])
def test_ties_are_no_reason_to_refuse(model, repository, classes):
    """All scores are equal but for rounding, which differs between one row and several."""
    graph = f"""(float[n,512] x) => (int64[n,1] best, float[n,{classes}] top, int64[n,{classes}] order) {{
        twice = Concat<axis=1>(x, x)
        scores = MatMul(twice, w)
        best = ArgMax<axis=1>(scores)
        k = Constant<value=int64[1] {{{classes}}}>()
        top, order = TopK(scores, k)
    }}"""
    parts = RANDOM.normal(size=(512, classes))
    build(save(model, graph, w=np.vstack([parts, 1 - parts])), repository, *CPU, 64)


@pytest.mark.parametrize(("source", "shape"), [(resnet_onnx, []), (minilm_onnx, ["--shape", "input_ids=1:32:256"])])
def test_real_models_are_batched(repository, source, shape):
    build(source(), repository, *CPU, 8, *shape)
