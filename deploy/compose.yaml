# docker compose -f deploy/compose.yaml up --build
# Nothing here asks for a token or a password, so the ports are published on loopback only.
name: stageline

services:
  stageline:
    image: stageline:cpu
    build: {context: .., dockerfile: deploy/docker/cpu.Dockerfile}
    ports: ["127.0.0.1:50051:50051"]
    volumes:
      - ./pipeline.yaml:/etc/stageline/pipeline.yaml:ro
      - cache:/home/stageline/.cache
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/ready')"]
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

volumes:
  cache:
  prometheus:
