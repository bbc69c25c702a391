groups:
  - name: stageline
    rules:
      - alert: StagelineDown
        expr: up{job="stageline"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      # A parked pipeline has no workers either, but nobody waits for it.
      - alert: StagelineStageWithoutWorker
        expr: stageline_workers_ready == 0 and ignoring (stage) stageline_requests_in_flight > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}: Requests wait for stage {{ $labels.stage }}, which has no worker."

      - alert: StagelineWorkersRestarting
        expr: increase(stageline_worker_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}: Stage {{ $labels.stage }} keeps restarting. The log says why."

      - alert: StagelineRequestsFailing
        expr: |
          sum without (status) (rate(stageline_requests_total{status="error"}[5m]))
            / sum without (status) (rate(stageline_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}: {{ $value | humanizePercentage }} of requests fail in a stage."

      - alert: StagelineRequestsDropped
        expr: |
          sum without (status) (rate(stageline_requests_total{status=~"rejected|cancelled"}[5m]))
            / sum without (status) (rate(stageline_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}: {{ $value | humanizePercentage }} of requests are rejected or cancelled."

      - alert: StagelineKeepsCapturing
        expr: |
          sum without (mode) (rate(stageline_stage_runs_total{mode="capture"}[5m]))
            / sum without (mode) (rate(stageline_stage_runs_total[5m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}: Stage {{ $labels.stage }} keeps meeting new shapes. Pad inputs to fewer."
