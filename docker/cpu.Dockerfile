# For the Ray head, gateways, store shards and CPU workers.
#   docker build --file docker/cpu.Dockerfile --tag REPOSITORY:TAG .
# Ray refuses a node whose Python differs from the head's, so give all images the same version.
ARG PYTHON_VERSION=3.11.13
FROM python:${PYTHON_VERSION}-slim-bookworm

# An index of PyTorch's CPU builds. Without one, pip takes the CUDA build, which works too but is several GB larger.
ARG TORCH_INDEX=""
RUN --mount=type=bind,target=/source sh /source/docker/install.sh otel

RUN useradd --uid 10001 --create-home baton
USER 10001
WORKDIR /home/baton
EXPOSE 50051 8000
ENTRYPOINT ["baton"]
