# docker build -f deploy/docker/cuda.Dockerfile -t stageline:cuda .
# No CUDA base image is needed: the extra brings the libraries, and `--gpus` the host's driver.
FROM python:3.11-slim-bookworm

# Debian removes old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*
# Use cuda12 for a driver before 580 or a GPU before Turing.
ARG CUDA=cuda13
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source[$CUDA]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Models, measurements and compiled kernels go to ~/.cache. A new volume there takes its owner.
RUN useradd --uid 10001 --create-home stageline \
    && install -d -o stageline -g stageline /home/stageline/.cache
USER 10001:10001
ENV HOME=/home/stageline
WORKDIR /home/stageline

EXPOSE 50051 9464
# tini passes SIGTERM on to the server, which drains, and reaps what a killed worker had started.
ENTRYPOINT ["tini", "--", "stageline"]
# The server refuses to start unless the file has `server.token_file`, `tls.client_ca` or `anonymous`.
CMD ["serve", "/etc/stageline/pipeline.yaml", "--listen", "0.0.0.0:50051", "--metrics", "0.0.0.0:9464"]
