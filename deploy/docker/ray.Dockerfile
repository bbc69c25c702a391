# docker build -f deploy/docker/ray.Dockerfile -t stageline:ray .
ARG BASE=stageline:cuda
FROM $BASE

USER 0
# KubeRay's probes call wget, on an agent that comes with ray[default].
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "ray[default]==2.44.1" "protobuf<7"
USER 10001:10001
ENV RAY_USAGE_STATS_ENABLED=0
