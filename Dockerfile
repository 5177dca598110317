# llama.cpp's server image, with ggml-ssd. docs/serving.md shows how to build and run it.
ARG LLAMA_IMAGE=ghcr.io/ggml-org/llama.cpp:server-cuda
# Its CUDA and its Ubuntu must be no newer than that image's.
ARG BUILD_IMAGE=docker.io/nvidia/cuda:12.8.1-devel-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-venv
COPY . /src
ARG CMAKE_ARGS
RUN python3 -m venv /venv && CMAKE_ARGS="-DGGML_SSD_CUDA=ON $CMAKE_ARGS" /venv/bin/pip wheel --no-deps -w /wheels /src

FROM ${LLAMA_IMAGE}
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*
COPY --from=build /wheels /opt/wheels
RUN python3 -m venv /opt/ggml-ssd && /opt/ggml-ssd/bin/pip install --no-cache-dir /opt/wheels/*.whl
ENV PATH=/opt/ggml-ssd/bin:$PATH
ENV GGML_SSD_HOST=/app
# The image's programs were built in another folder, which their run paths still name.
ENV LD_LIBRARY_PATH=/app:$LD_LIBRARY_PATH
ENTRYPOINT ["ggml-ssd", "run", "--", "llama-server"]
