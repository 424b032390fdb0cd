"""`--fp16` on values that half precision cannot hold. ONNX's reference evaluator really computes in FP16."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.engines.kit import build, refusal, save

FP16 = "--cpu", "--max-batch", 2, "--fp16"
X = np.float32([[0.9, 0.1, 0.5, 0.7]])
EYE = np.eye(4)


def half_of(model, repository, body, *arguments, **weights):
    """The converted file of a graph whose last node, `plain`, has no reason to stay FP32."""
    graph = f"(float[n,4] x) => (float[n,4] y, float[n,4] z) {{ {body} [plain] z = MatMul(x, v) }}"
    build(save(model, graph, v=EYE, **weights), repository, *FP16, *arguments)
    return onnx.load(repository / "m/1/model.onnx")


@pytest.mark.parametrize("arguments", [[], ["--no-verify"]])
@pytest.mark.parametrize(
    ("body", "weights", "x"),
    [
        ("a = MatMul(x, w) b = MatMul(a, w) c = Relu(b) y = Div(c, d)", {"w": EYE * 686, "d": 1000}, X),
        ("a = MatMul(x, w) y = MatMul(a, w)", {"w": EYE * 686}, X),
        ("y = MatMul(x, w)", {"w": EYE * 1e6}, X),
        ("a = Mul(x, w) b = Mul(a, w) c = Constant<value=float {1e-8}>() y = Mul(b, c)", {"w": 1e4}, X),
        ("a = Sub(x, mean) y = Div(a, deviation)", {"mean": 4e5, "deviation": 2e5}, X * 1e6),
        ("a = Mul(x, w) b = Mul(a, w) c = Div(b, w) y = Div(c, w)", {"w": 1e-4}, X),
    ],
    ids=["activation", "output", "weight", "constant", "input", "underflow"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_half_precision_cannot_hold_stays_fp32(model, repository, body, weights, x, arguments):
    half = half_of(model, repository, body, *arguments, **weights)
    onnx.checker.check_model(half, full_check=True)
    [expected], [found] = (ReferenceEvaluator(graph).run(["y"], {"x": x}) for graph in (str(model), half))
    np.testing.assert_allclose(found, expected, rtol=5e-3)
    assert {tensor.name: tensor.data_type for tensor in half.graph.initializer}["v"] == onnx.TensorProto.FLOAT16


def test_tokens_of_the_whole_vocabulary_are_tried(model, repository):
    """In language models a few tokens give activations far above those of the rest."""
    graph = """(int64[n,32] ids) => (float[n,32,4] y) {
        same = Identity(ids)
        vectors = Gather(table, same)
        large = Mul(vectors, factor)
        y = Div(large, factor)
    }"""
    table = np.ones((1000, 4))
    table[5::10] = 900
    build(save(model, graph, table=table, factor=900), repository, *FP16)
    [found] = ReferenceEvaluator(str(repository / "m/1/model.onnx")).run(None, {"ids": np.full((1, 32), 5)})
    np.testing.assert_allclose(found, 900)


def test_an_attention_mask_keeps_nothing_in_fp32(model, repository):
    body = "hidden = Less(x, half) masked = Where(hidden, lowest, x) y = Softmax(masked)"
    half = half_of(model, repository, body, half=0.3, lowest=np.finfo(np.float32).min)
    assert {tensor.data_type for tensor in half.graph.initializer} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("kind", ["float16", "int64"])
def test_a_graph_with_nothing_to_convert(model, repository, kind):
    save(model, f"({kind}[n,4] x) => ({kind}[n,4] y) {{ y = Neg(x) }}")
    assert "--fp16 does nothing" in refusal(model, repository, *FP16)
