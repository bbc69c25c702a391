apiVersion: 1
providers:
  - name: stageline
    type: file
    options: {path: /etc/grafana/dashboards}
