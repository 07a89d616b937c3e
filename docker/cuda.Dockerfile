# For NVIDIA workers. PyTorch brings CUDA's libraries and Triton; the node brings the driver.
#   docker build --file docker/cuda.Dockerfile --tag REPOSITORY:TAG-cuda .
# Ray refuses a node whose Python differs from the head's, so give all images the same version.
ARG PYTHON_VERSION=3.11.13
FROM python:${PYTHON_VERSION}-slim-bookworm

# Triton compiles a launcher in C for each kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source sh /source/docker/install.sh otel

# Where GKE mounts the driver. NVIDIA_VISIBLE_DEVICES is left to the device plugin, so a pod sees only its own GPUs.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN useradd --uid 10001 --create-home baton
USER 10001
WORKDIR /home/baton
EXPOSE 50051 8000
ENTRYPOINT ["baton"]
