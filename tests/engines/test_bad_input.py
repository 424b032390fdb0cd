"""Each mistake gets one line that names it, and leaves the repository as it was."""

import sys

import pytest

from inferstream.engines import load_recipe
from tests.engines.kit import convolution, refusal, save

TARGETS = pytest.mark.parametrize("target", ["--cpu", "--rtx"])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda content: content[: len(content) // 2], "damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX file"),
        (lambda content: b"", "no complete ONNX graph"),
    ],
)
def test_a_damaged_file(model, repository, damage, complaint):
    model.write_bytes(damage(model.read_bytes()))
    assert complaint in refusal(model, repository, "--rtx")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "give --max-batch N and --shape images=3xMIN:MAXxMIN:MAX"),
        ("--max-batch 4", "without a range; give --shape images=3xMIN:MAXxMIN:MAX"),
        ("--max-batch 4 --shape images=3x64:32x32", "64:32 of 'images' must rise"),
        ("--max-batch 4 --shape images=3x8:64:32x32", "must rise"),
        ("--max-batch 4 --shape images=1x3x32x32", "the batch axis is left out"),
        ("--max-batch 4 --shape images=4x32x32", "does not fit"),
        ("--max-batch 4 --shape images=3x-1x32", "cannot read the shape"),
        ("--max-batch 4 --shape image=3x32x32", "no input 'image'; it has images"),
        ("--max-batch -1", "max_batch: Expected `int` >= 0"),
        ("--name ../up", "cannot name a model"),
        ("--workspace 2048", "a number with a unit"),
        ("--optimization-level 6", "<= 5"),
        ("--shape images=1x3x8x8 --image-input --mean 1,2", "has 3 channels"),
        ("--shape images=1x3x8x8 --image-input --std 0", "not 0"),
        ("--image-input --mean 123.7,116.3,103.5", "divide it and `std` by 255"),
        ("--recipe absent.toml", "cannot read absent.toml"),
    ],
)
def test_wrong_flags(model, repository, arguments, complaint):
    assert complaint in refusal(convolution(model), repository, "--rtx", *arguments.split())


@TARGETS
@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        ("(float[1,4] x) => (float[1,4] y) { y = Neg(x) }", "no dynamic first axis"),
        ("(float[n,4] x) => (float[a,b] y) { y = Transpose(x) }", "one row for each row"),
        ("(float[n,4] x) => (float[a,4] y) { y = Concat<axis=0>(x, x) }", "one row for each row"),
        ("(float[n,4] x) => (float[n,n] y) { t = Transpose(x) y = MatMul(x, t) }", "one row for each row"),
        ("(float[n,4] x) => (float[n,4] y) { y = Frobnicate(x) }", "Frobnicate"),
        ("(float[n,4] x) => (float[n,4] y) { y = own.Plugin(x) }", "lacks the operator"),
        ("(float[n,4] x) => (float[n,4] y) { y = Neg(nowhere) }", "m.onnx"),
    ],
)
def test_an_unsupported_graph(model, repository, target, graph, complaint):
    assert complaint in refusal(save(model, graph), repository, target, "--max-batch", 4)


@TARGETS
def test_a_scalar(model, repository, target):
    graph = "(float[2] x, float s) => (float[2] y) { y = Mul(x, s) }"
    assert "'s' is a scalar" in refusal(save(model, graph), repository, target)


def test_a_type_that_tensorrt_lacks(model, repository):
    graph = "(string[2] x) => (string[2] y) { y = Identity(x) }"
    assert "'x' holds STRING" in refusal(save(model, graph), repository, "--rtx")


def test_a_failed_build_shows_the_first_error(model, repository):
    save(model, "(float[n,a] x, float[n,b] z) => (float[n,a] y) { [sum] y = Add(x, z) }")
    line = refusal(model, repository, "--rtx", "--max-batch", 4, "--shape", "x=2:3", "--shape", "z=4:5", "--no-verify")
    assert "could not build" in line
    assert "sum" in line
    assert "CUDA" not in line


def test_rtx_never_stands_in_for_tensorrt(model, repository, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    line = refusal(model, repository, "--max-batch", 4)
    assert "pip install tensorrt==" in line
    assert "docker compose run --rm builder" in line


def test_a_recipe_as_windows_saves_it(tmp_path):
    text = 'max_batch = 4\n[builder]\ntiming_cache = "café"\nmemory_pools.workspace = "1 gib"\n'
    (tmp_path / "recipe.toml").write_text(text, "utf-8-sig", newline="\r\n")
    builder = load_recipe(tmp_path / "recipe.toml").builder
    assert (builder.timing_cache, builder.memory_pools) == (tmp_path / "café", {"workspace": 2**30})
