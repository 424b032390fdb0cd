"""The models that the traffic is for. Each but `wide` answers a row of bytes with its CRC-32."""

from pathlib import Path

from tests.harness import write_model

SECRET = "hunter2-c0ffee"
WIDTH = 384
CHECKSUM = """
import zlib
return {"y": np.array([[zlib.crc32(row)] for row in inputs["x"]], np.uint32)}
"""
SLOW = """
time.sleep(0.15)
while os.path.exists(folder + "/hang"):
    time.sleep(0.05)
"""
PICKY = """
for row in inputs["x"]:
    text = row[:60].tobytes().decode("latin-1").split(";")[0]
    if text.startswith("fail"):
        raise RuntimeError("cannot score " + text)
    if text.startswith("refuse"):
        return pb.TritonError("will not score " + text, pb.TritonError.INVALID_ARG)
"""
TABLES = {
    "quick": {},
    "slow": {},
    "picky": {"version": 1},
    "wide": {},
    "coded": {
        "triton_model": "picky",
        "version": 1,
        "codec": f"{Path(__file__).with_name('codec.py')}:Raising",
        "options": {"password": SECRET},
    },
}


def write_models(repository):
    signature = {"x": ("UINT8", [-1])}, {"y": ("UINT32", [1])}
    write_model(repository, "quick", *signature, CHECKSUM, max_batch=1024)
    write_model(repository, "slow", *signature, SLOW + CHECKSUM, max_batch=1024)
    for version, body in enumerate([PICKY + CHECKSUM, 'raise RuntimeError("the weights are damaged")'], 1):
        write_model(
            repository, "picky", *signature, body, max_batch=64, version=version, config="version_policy { all {} }"
        )
    body = f'return {{"y": inputs["x"] + np.arange({WIDTH}, dtype=np.uint32)}}'
    write_model(repository, "wide", {"x": ("UINT8", [1])}, {"y": ("UINT32", [WIDTH])}, body, max_batch=1024)
