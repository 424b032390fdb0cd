"""One Triton server, each model on it against its codec, and shared memory."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress

from tritonclient.grpc import service_pb2

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.pipeline.budget import Budget
from inferstream.pipeline.replica import Replica
from inferstream.schemas.signature import Signature
from inferstream.schemas.units import MiB
from inferstream.tools.doctor.findings import Finding, fault, ok, warning
from inferstream.triton.access import check_access
from inferstream.triton.control import Control, NoSuchModel, loaded
from inferstream.triton.endpoint import Endpoint
from inferstream.triton.errors import TritonError
from inferstream.triton.shared_memory import WORTHWHILE, Region


def check_triton(
    url: str, config: Config, models: Collection[str], signatures: dict[str, Signature]
) -> Iterator[Finding]:
    """Adds to `signatures` those of the models that can be served."""
    try:
        with Control(url, config.triton) as control:
            check_access(control.endpoint, config.triton)
            health = control.health()
            if not health.live:
                raise SetupError(health.reason)
            yield ok("triton", f"version {health.version} at {url}; {'TLS' if config.triton.tls_in_use else 'no TLS'}")
            for name in models:
                yield _check_model(name, config, control, signatures)
            if config.triton.shared_memory:
                yield _check_shared_memory(control.endpoint, config)
    except SetupError as error:
        yield fault("triton", error)


def _check_model(name: str, config: Config, control: Control, signatures: dict[str, Signature]) -> Finding:
    model = config.models[name]
    subject = f"model {name}" + (f" at {control.url}" if len(config.triton.url) > 1 else "")
    replica = Replica(name, model, control.endpoint, config.limits)
    try:
        replica.probe()
    except SetupError as error:
        return fault(subject, error)
    except TritonError as error:
        return fault(subject, _why_absent(name, config, control, str(error)))
    signature = signatures[name] = replica.codec.model
    batches = f"batches of {signature.max_batch}" if signature.max_batch > 1 else "no batching"
    return ok(subject, f"{model.codec or model.task}, {batches}: {signature}")


def _why_absent(name: str, config: Config, control: Control, problem: str) -> str:
    try:
        states = control.versions(config.in_triton(name))
    except NoSuchModel as error:
        return f"{error}; put it in the model repository, or set `triton_model`"
    except SetupError:  # The index may be restricted.
        states = []
    if versions := loaded(states):
        return f"{problem}, only {', '.join(map(str, versions))}; change `version`, or the model's version_policy"
    if reasons := {state.reason for state in states} - {"", "unloaded"}:
        return f"{problem}: {min(reasons)}; mend that, then run `inferstream models load {name}`"
    return f"{problem}; run `inferstream models load {name}`"


def _check_shared_memory(endpoint: Endpoint, config: Config) -> Finding:
    subject, fallback = "shared memory", "large tensors will take the slower way through gRPC"
    try:
        region = Region(WORTHWHILE)
    except OSError as error:
        return warning(subject, f"/dev/shm cannot be used ({error.strerror}), so {fallback}; give it room")
    try:
        request = service_pb2.SystemSharedMemoryRegisterRequest(
            name=region.name, key=f"/{region.name}", byte_size=region.size
        )
        endpoint.rpc("SystemSharedMemoryRegister", request)
        with suppress(TritonError):
            endpoint.rpc(
                "SystemSharedMemoryUnregister", service_pb2.SystemSharedMemoryUnregisterRequest(name=region.name)
            )
    except TritonError as error:
        remedy = "share /dev/shm with it and run both as one user, or set `shared_memory = false` under [triton]"
        return warning(subject, f"Triton at {endpoint.url} refused it ({error}), so {fallback}; {remedy}")
    finally:
        region.remove()
    free, wanted = shutil.disk_usage("/dev/shm").free // MiB, Budget(config.limits.memory).work.size // MiB
    if free < wanted:
        return warning(subject, f"/dev/shm has {free} MiB free, so some {fallback}; give it {wanted} MiB a worker")
    return ok(subject, f"Triton at {endpoint.url} can use it")
