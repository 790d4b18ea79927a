ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUNTIME_IMAGE=docker.io/library/debian:bookworm-slim
ARG PYTHON_IMAGE=docker.io/library/python:3.12-slim-bookworm

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
# The dependencies alone first, so that this layer is reused until the manifests change.
COPY Cargo.toml Cargo.lock ./
COPY loadtest/Cargo.toml loadtest/
COPY python/Cargo.toml python/
# Cargo reads every member of the workspace, although the image has no use for the Python module.
RUN mkdir src loadtest/src python/src \
    && touch src/lib.rs loadtest/src/lib.rs python/src/lib.rs \
    && echo 'fn main() {}' | tee src/main.rs > loadtest/src/main.rs \
    && cargo build --release --locked --workspace --exclude verirow-python
COPY src src
COPY loadtest loadtest
# Copied files keep their times, which may be older than the stand-ins'.
RUN touch src/lib.rs src/main.rs loadtest/src/lib.rs loadtest/src/main.rs \
    && cargo build --release --locked --workspace --exclude verirow-python

FROM ${RUNTIME_IMAGE} AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home verirow \
    && install -d -o verirow -g verirow /models
COPY --from=build /source/target/release/verirow /source/target/release/verirow-loadtest /usr/local/bin/
USER 10001:10001
ENV HF_HOME=/models VERIROW_HOST=0.0.0.0 VERIROW_PORT=8000
VOLUME /models
EXPOSE 8000
# The start period covers a first download.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD curl --fail --silent --noproxy '*' "http://127.0.0.1:${VERIROW_PORT}/health" || exit 1
ENTRYPOINT ["verirow"]
CMD ["serve"]

# Of the CUDA toolkit, only NVRTC is needed. The container runtime brings the driver.
FROM ${PYTHON_IMAGE} AS nvrtc
RUN python3 -m pip install --no-cache-dir --target /wheel nvidia-cuda-nvrtc-cu12==12.9.86

FROM runtime AS cuda
COPY --from=nvrtc /wheel/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 /wheel/nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.9 /opt/nvrtc/
ENV VERIROW_DEVICE=cuda LD_LIBRARY_PATH=/opt/nvrtc:/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The default target.
FROM runtime AS cpu
