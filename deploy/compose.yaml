# export STAGELINE_TOKEN=$(openssl rand -hex 32)
# docker compose -f deploy/compose.yaml up --build
# Prometheus and Grafana ask for no password, and nothing has TLS, so ports are on loopback only.
name: stageline

services:
  stageline:
    image: stageline:cpu
    build: {context: .., dockerfile: deploy/docker/cpu.Dockerfile}
    command: >-
      serve /etc/stageline/pipeline.yaml --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464
      --token-file /run/secrets/token
    secrets: [token]
    ports: ["127.0.0.1:50051:50051"]
    volumes:
      - ./pipeline.yaml:/etc/stageline/pipeline.yaml:ro
      - cache:/home/stageline/.cache
    healthcheck:
      # urllib would go through a proxy that Docker has put in the environment.
      test:
        - CMD
        - python
        - -c
        - >-
          from http.client import HTTPConnection; probe = HTTPConnection("127.0.0.1:9464");
          probe.request("GET", "/ready"); exit(probe.getresponse().status != 200)
      start_period: 10m
    stop_grace_period: 40s  # longer than the pipeline's drain_timeout
    restart: on-failure:3

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/stageline.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/stageline.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/stageline.json:ro
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/stageline.json
      # Visitors can look, and there is no administrator with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # Each of these would call out.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"

secrets:
  token: {environment: STAGELINE_TOKEN}

volumes:
  cache:
  prometheus:
