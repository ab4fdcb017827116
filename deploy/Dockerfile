# vLLM's image with kvtier in it, for both the engines and the server. From the repository's root:
#   docker build -f deploy/Dockerfile -t kvtier .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

# The wheel is built in the same image, so that it fits its Python, CUDA and C library, which change
# between vLLM's releases. The image has nvcc, but not the NVTX headers.
FROM ${VLLM_IMAGE} AS wheel
# Such as 90, for a quicker build. By default those of docs/install.md.
ARG CUDAARCHS
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends "cuda-nvtx-$(cut -d. -f1,2 <<<"$CUDA_VERSION" | tr . -)" \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /kvtier
COPY . .
# The packages that this installs could point python3 back at Ubuntu's own.
RUN PYTHON=$(realpath "$(command -v python3)") KVTIER_REQUIRE_CUDA=ON scripts/wheel

FROM ${VLLM_IMAGE}
# The server runs as 9400, and a new volume takes the owner of the folder that it covers.
RUN --mount=type=bind,from=wheel,source=/kvtier/dist,target=/wheel \
    python3 -m pip install --no-cache-dir --no-index /wheel/kvtier-*.whl \
    && groupadd --gid 9400 kvtier \
    && useradd --uid 9400 --gid 9400 --no-create-home --shell /usr/sbin/nologin kvtier \
    && install -d -o 9400 -g 9400 /run/kvtier /var/cache/kvtier
# With CUDA's default of 8 hardware queues, the model's streams can wait for the copies'.
ENV CUDA_DEVICE_MAX_CONNECTIONS=32
# The user, root, and the entrypoint, `vllm serve`, stay vLLM's.
