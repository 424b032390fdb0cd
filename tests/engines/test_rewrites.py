"""Rewritten graphs against the originals. ONNX's reference evaluator, unlike onnxruntime, really computes in FP16."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from inferstream.engines import ImageInput, Profile, Recipe, build
from tests.engines import kit

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIXELS = np.random.default_rng(1).integers(0, 256, (2, 6, 9, 3), np.uint8)


def evaluate(path, **inputs):
    return ReferenceEvaluator(str(path)).run(None, inputs)[0]


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize("fp16", [False, True])
def test_pixels_give_what_the_prepared_floats_gave(model, repository, bgr, fp16):
    image = ImageInput(mean=MEAN, std=STD, bgr=bgr)
    recipe = Recipe(max_batch=2, fp16=fp16, image_input=image, profiles=[Profile(shapes={"images": "3x6x4:12"})])
    built = build(kit.convolution(model), repository, recipe, target="cpu")
    planes = [(PIXELS[..., channel] / 255 - MEAN[channel]) / STD[channel] for channel in range(3)]
    expected = evaluate(model, images=np.stack(planes[::-1] if bgr else planes, 1).astype(np.float32))
    np.testing.assert_allclose(
        evaluate(built.path / "model.onnx", images=PIXELS), expected, atol=0.03 if fp16 else 1e-4
    )
    assert str(built.manifest.interface.inputs[0]) == "images UINT8[-1, 6, -1, 3]"
    assert built.manifest.interface.bounds() == [{"images": {"min": [6, 4, 3], "max": [6, 12, 3]}}]


def test_an_unbatched_half_precision_model_with_channels_last(model, repository):
    kit.save(model, "(float16[2,6,9,3] x) => (float16[2,6,9,3] y) { y = Neg(x) }")
    built = build(model, repository, Recipe(image_input=ImageInput()), target="cpu")
    np.testing.assert_allclose(evaluate(built.path / "model.onnx", x=PIXELS), PIXELS / -255, atol=1e-3)


def test_fp16_does_not_overflow_in_a_layer_normalisation(model, repository):
    graph = """(float[n,4] x) => (float[n,4] y) {
        mean = ReduceMean<axes=[1]>(x)
        centred = Sub(x, mean)
        square = Pow(centred, two)
        variance = ReduceMean<axes=[1]>(square)
        safe = Add(variance, epsilon)
        deviation = Sqrt(safe)
        y = Div(centred, deviation)
    }"""
    built = build(kit.save(model, graph, two=2, epsilon=1e-5), repository, Recipe(max_batch=2, fp16=True), target="cpu")
    x = np.float32([[-900, 0, 300, 1500]])
    np.testing.assert_allclose(evaluate(built.path / "model.onnx", x=x), (x - x.mean()) / x.std(), atol=2e-3)


def test_a_rewrite_that_changes_the_answers_is_refused(model, repository):
    graph = "(float[n,4] x) => (float[n,4] y) { gap = Sub(a, b) y = Mul(x, gap) }"
    arguments = kit.save(model, graph, a=1000.2, b=1000), repository, "--cpu", "--max-batch", 2, "--fp16"
    assert "--fp16 changes the output 'y'" in kit.refusal(*arguments)
    assert kit.build(*arguments, "--no-verify")["version"] == 1


def test_image_input_needs_an_image(model, repository):
    assert "four axes" in kit.refusal(model, repository, "--cpu", "--max-batch", 2, "--image-input")
