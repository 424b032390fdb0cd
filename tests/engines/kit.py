"""Small ONNX files, and the command as a user runs it."""

import tomllib

import numpy as np
import onnx
import onnx.parser
from click.testing import CliRunner
from google.protobuf import text_format
from tritonclient.grpc import InferenceServerClient, InferInput, model_config_pb2
from tritonclient.utils import np_to_triton_dtype

from inferstream.cli import main


def save(path, graph, metadata=None, **weights):
    """Writes a graph given in ONNX's text syntax, without its name."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17, "own" : 1]> graph {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def linear(path, factor=2, width=4, metadata=None):
    graph = f"(float[n,{width}] x) => (float[n,{width}] y) {{ [product] y = MatMul(x, w) }}"
    return save(path, graph, metadata, w=np.eye(width) * factor)


def sequence(path):
    graph = """(float[n,length] x, float[n,length] mask, float[n] shift) => (float[n,length] y, float[n] negated) {
        y = Mul(x, mask)
        negated = Neg(shift)
    }"""
    return save(path, graph)


KERNEL = np.random.default_rng(0).normal(size=(5, 3, 3, 3))


def convolution(path, shape="n,3,height,width"):
    return save(path, f"(float[{shape}] images) => (float[n,5,a,b] maps) {{ maps = Conv(images, w) }}", w=KERNEL)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def build(model, repository, *arguments):
    """The printed table."""
    result = run("engine", "build", model, "--repository", repository, *arguments)
    assert result.exit_code == 0, result.stderr
    [table] = tomllib.loads(result.stdout)["models"].values()
    return table


def refusal(model, repository, *arguments):
    """The one line of a build that fails and changes nothing."""
    before = snapshot(repository)
    result = run("engine", "build", model, "--repository", repository, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert snapshot(repository) == before
    [line] = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    return line


def snapshot(folder):
    return folder.exists() and {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def infer(url, name, version="", **arrays):
    inputs = [InferInput(n, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a) for n, a in arrays.items()]
    with InferenceServerClient(url) as client:
        result = client.infer(name, inputs, version)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}
