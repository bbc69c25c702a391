global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: stageline
    static_configs:
      - targets: ["stageline:9464"]  # its name in Compose; beside a server, 127.0.0.1:9464
