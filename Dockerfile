# The default target is the worker. docker-compose.yml builds the others, and gives NVIDIA_RELEASE.
ARG NVIDIA_RELEASE=26.09
ARG PYTHON_IMAGE=python:3.12.12-slim-trixie

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . && cp constraints.txt /wheel

# Builds TensorRT engines. A plan loads only on the TensorRT that built it, so this image has Triton's tag.
FROM nvcr.io/nvidia/tensorrt:${NVIDIA_RELEASE}-py3 AS builder
# An environment of its own leaves the image's packages as they are, and still sees its TensorRT.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --target /opt/uv uv==0.14.0 \
    && /opt/uv/bin/uv venv --system-site-packages --python python3 /opt/inferstream \
    && /opt/uv/bin/uv pip install --no-cache -c /wheel/constraints.txt --python /opt/inferstream "$(echo /wheel/*.whl)[onnx]"
ENV PATH=/opt/inferstream/bin:${PATH}

# Without a GPU: `engine build --cpu` writes Python-backend models that run on onnxruntime.
FROM ${PYTHON_IMAGE} AS builder-cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir -c /wheel/constraints.txt "$(echo /wheel/*.whl)[onnx]"

FROM nvcr.io/nvidia/tritonserver:${NVIDIA_RELEASE}-py3 AS triton-cpu
RUN pip install --no-cache-dir --break-system-packages onnxruntime==1.32.0

FROM ${PYTHON_IMAGE} AS worker
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir -c /wheel/constraints.txt "$(echo /wheel/*.whl)[registry,s3,tracing]" \
    && useradd --uid 10001 --create-home inferstream
USER 10001
WORKDIR /home/inferstream
# A container's own loopback cannot be published.
ENV INFERSTREAM_WEB__HOST=0.0.0.0
EXPOSE 6066
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:6066/healthz')"]
ENTRYPOINT ["inferstream"]
CMD ["worker", "--config", "/etc/inferstream/inferstream.toml"]
