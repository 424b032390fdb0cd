"""A request that a configured model accepts, as Python source for a person to paste."""

from math import prod

from tritonclient.grpc import model_config_pb2

from inferstream.local.triton import Triton
from inferstream.schemas.config import Config
from inferstream.schemas.model_config import ModelConfig

_IMAGE = '{"image": base64.b64encode(open("photo.jpg", "rb").read()).decode()}'


def example_request(config: Config, triton: Triton) -> str:
    """Prefers a model for which the person needs no file."""
    inputs = {name: _input(name, model, triton) for name, model in config.models.items()}
    name = min(inputs, key=lambda name: inputs[name] == _IMAGE)
    return f'{{"model": "{name}", "input": {inputs[name]}}}'


def _input(name: str, model: ModelConfig, triton: Triton) -> str:
    if model.task in ("text_generation", "text_to_image"):
        return '{"prompt": "A lighthouse at dawn"}'
    if model.task != "tensor":
        return '{"text": "Where is my parcel?"}' if model.tokenizer else _IMAGE
    with triton.client() as client:
        specs = client.get_model_config(model.triton_model or name).config.input
    tensors = []
    for spec in specs:
        datatype = model_config_pb2.DataType.Name(spec.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
        shape = [abs(dim) for dim in spec.dims]
        zero = {"BYTES": '""', "BOOL": "False"}.get(datatype, "0")
        tensors.append(
            f'"{spec.name}": {{"datatype": "{datatype}", "shape": {shape}, "data": [{zero}] * {prod(shape)}}}'
        )
    return f"{{{', '.join(tensors)}}}"
