# The same stack without a GPU: docker compose -f docker-compose.yml -f docker-compose.cpu.yml up
services:
  triton:
    image: inferstream-triton-cpu:${NVIDIA_RELEASE:-26.09}
    pull_policy: build
    build:
      context: .
      target: triton-cpu
      args: { NVIDIA_RELEASE: "${NVIDIA_RELEASE:-26.09}" }
    deploy: !reset null

  builder:
    image: inferstream-builder-cpu
    pull_policy: build
    build: { target: builder-cpu }
    entrypoint: [inferstream, engine, build, --repository, /models, --cpu]
    deploy: !reset null
