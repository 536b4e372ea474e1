# From the project's root: docker build -f docker/Dockerfile --target cpu -t cbct2ct .   (or --target cuda)
FROM python:3.14-slim-bookworm AS wheel
COPY LICENSE README.md pyproject.toml setup.cfg /source/
COPY pipeline /source/pipeline
COPY bundles /source/bundles
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM python:3.14-slim-bookworm AS base
RUN useradd --uid 1000 --no-create-home cbct2ct && install -d -o cbct2ct /data
# Caches need a home that any `docker run --user` can write to, and torch needs a user's name.
ENV HOME=/tmp USER=cbct2ct
WORKDIR /data
ENTRYPOINT ["cbct2ct"]
CMD ["--help"]

FROM base AS cuda
# Torch's own wheels hold CUDA, and the host lends its driver. torch.compile needs a C compiler.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl
USER 1000

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_VERSION=2.15.0
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "torch==$TORCH_VERSION"
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl
USER 1000
