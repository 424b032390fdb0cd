import pytest
from PIL import Image

from inferstream.client import Client
from tests.codecs import signatures
from tests.harness import Service, load_model, unload_model

# Doubles its rows. One that begins with 666 fails, and one with 777 takes half a second.
DOUBLE = """
x = inputs["x"]
if (x[:, 0] == 666).any():
    raise RuntimeError("cursed row")
if (x[:, 0] == 777).any():
    time.sleep(0.5)
return {"y": x * 2}
"""
# An ensemble for every task that takes a picture, which must be 40 x 30.
VISION = {
    "logits": ("FP32", [3], [1, 3, 2]),
    "vector": ("FP32", [2], [3, 4]),
    "corners": ("FP32", [-1, 5], [[10, 15, 30, 25, 0.5]]),
    "boxes": ("FP32", [-1, 4], [[10, 15, 20, 10]]),
    "scores": ("FP32", [-1], [0.5]),
    "labels": ("BYTES", [-1], ["dog"]),
    "points": ("FP32", [-1, 2, 3], [[[15, 20, 1], [25, 20, 0]]]),
    "halves": ("BYTES", [-1], ["100,100"]),
    "strips": ("BYTES", [-1], ["900,300"]),
}
ROLES = {
    "classification": {"scores": "logits"},
    "embedding": {"embedding": "vector"},
    "detection": {"boxes": "corners", "labels": "labels"},
    "keypoint": {"keypoints": "points", "boxes": "boxes", "scores": "scores"},
    "ocr": {"boxes": "boxes", "texts": "labels", "scores": "scores"},
    "instance_segmentation": {"rles": "halves", "boxes": "boxes", "labels": "labels", "scores": "scores"},
    "semantic_segmentation": {"rles": "strips", "labels": "labels"},
}


@pytest.fixture(scope="package")
def service(kafka, triton, tmp_path_factory):
    """One worker, with a store and HTTP, and a model of each task named after it, and those that the manual names."""
    folder = tmp_path_factory.mktemp("client")
    outputs = {name: (datatype, dims) for name, (datatype, dims, _) in VISION.items()}
    vision = f"""
    rows = len(inputs["input"])
    return {{n: np.array([row] * rows, object if t == "BYTES" else np.float32) for n, (t, _, row) in {VISION}.items()}}
    """
    load_model(triton, "client_double", {"x": ("FP32", [-1])}, {"y": ("FP32", [-1])}, DOUBLE, max_batch=512)
    load_model(triton, "client_vision", signatures.FILES, outputs, vision)
    load_model(triton, "client_llm", *signatures.VLLM, max_batch=0, config=signatures.DECOUPLED)
    load_model(triton, "client_painter", *signatures.DIFFUSION, max_batch=0)
    risk = 'return {"risk": inputs["x"][:, :1] / inputs["x"][:, 1:]}'
    load_model(triton, "client_fraud", {"x": ("FP32", [2])}, {"risk": ("FP32", [1])}, risk, version=3)
    models = {task: {"triton_model": "client_vision", "task": task, "tensors": roles} for task, roles in ROLES.items()}
    models["double"] = {"triton_model": "client_double"}
    models["pinned"] = {"triton_model": "client_double", "version": 1, "sha256": "ab" * 32}
    models["text_generation"] = {"triton_model": "client_llm", "task": "text_generation"}
    models["text_to_image"] = {"triton_model": "client_painter", "task": "text_to_image"}
    names = {"resnet": "classification", "minilm": "embedding", "yolo": "detection", "llm": "text_generation"}
    models |= {name: models[task] for name, task in names.items()} | {"fraud": {"triton_model": "client_fraud"}}
    store = {"url": str(folder / "store"), "wait": "50ms"}
    web = {"infer": True, "token": "a-token-for-the-tests"}
    with Service(kafka, triton, folder / "service", partitions=2, models=models, store=store, web=web) as service:
        service.url, service.token = f"http://127.0.0.1:{service.start().port}", web["token"]
        service.plain = {
            "bootstrap_servers": service.bootstrap_servers,
            "requests": service.requests,
            "replies": service.replies_topic,
        }
        yield service
    for name in {model["triton_model"] for model in models.values()}:
        unload_model(triton, name)


@pytest.fixture(scope="package")
def over_kafka(service):
    with Client(service.config) as client:
        yield client


@pytest.fixture(scope="package")
def over_http(service):
    with Client(service.config, url=service.url) as client:
        yield client


@pytest.fixture(params=["over_kafka", "over_http"])
def client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def picture(tmp_path):
    Image.new("RGB", (40, 30), "gray").save(tmp_path / "gray.png")
    return tmp_path / "gray.png"
