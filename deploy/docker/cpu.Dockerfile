# docker build -f deploy/docker/cpu.Dockerfile -t stageline:cpu .
FROM python:3.11-slim-bookworm

# This names Debian's package of an OpenCL driver. PoCL runs on the CPU. CPU stages need none.
ARG OPENCL_DRIVER=pocl-opencl-icd
# Debian removes old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini ${OPENCL_DRIVER:+"$OPENCL_DRIVER"} \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source[opencl]"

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
