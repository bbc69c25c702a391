# For `promtool test rules`. Each test sets one case that should fire among some that should not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="stageline", instance="bad"}', values: 1 0 0 0 0}
      - {series: 'up{job="stageline", instance="restarted"}', values: 1 1 1 0 0}
      - {series: 'up{job="another", instance="foreign"}', values: 0 0 0 0 0}
    alert_rule_test:
      - alertname: StagelineDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: stageline, instance: bad}
            exp_annotations: {summary: bad does not answer.}

  - interval: 1m
    input_series:
      - {series: 'stageline_workers_ready{pipeline="busy", stage="bad"}', values: 1 0 0 0 0}
      - {series: 'stageline_workers_ready{pipeline="busy", stage="sound"}', values: 1 1 1 1 1}
      - {series: 'stageline_workers_ready{pipeline="busy", stage="loading"}', values: 1 1 1 1 0}
      - {series: 'stageline_requests_in_flight{pipeline="busy"}', values: 3+0x4}
      - {series: 'stageline_workers_ready{pipeline="parked", stage="sound"}', values: 0+0x4}
      - {series: 'stageline_requests_in_flight{pipeline="parked"}', values: 0+0x4}
    alert_rule_test:
      - alertname: StagelineStageWithoutWorker
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: busy, stage: bad}
            exp_annotations: {summary: "busy: Requests wait for stage bad, which has no worker."}

  - interval: 1m
    input_series:
      - {series: 'stageline_worker_restarts_total{pipeline="bad", stage="bad"}', values: 0+0x9 1 2 3+0x30}
      - {series: 'stageline_worker_restarts_total{pipeline="bad", stage="twice"}', values: 0+0x9 1 2+0x31}
    alert_rule_test:
      - alertname: StagelineWorkersRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: bad, stage: bad}
            exp_annotations: {summary: "bad: Stage bad keeps restarting. The log says why."}
      - {alertname: StagelineWorkersRestarting, eval_time: 30m}

  - interval: 1m
    input_series:
      - {series: 'stageline_requests_total{pipeline="bad", status="ok"}', values: 0+70x15}
      - {series: 'stageline_requests_total{pipeline="bad", status="error"}', values: 0+10x15}
      - {series: 'stageline_requests_total{pipeline="bad", status="rejected"}', values: 0+15x15}
      - {series: 'stageline_requests_total{pipeline="bad", status="cancelled"}', values: 0+5x15}
      - {series: 'stageline_requests_total{pipeline="fair", status="ok"}', values: 0+92x15}
      - {series: 'stageline_requests_total{pipeline="fair", status="error"}', values: 0+4x15}
      - {series: 'stageline_requests_total{pipeline="fair", status="rejected"}', values: 0+4x15}
      - {series: 'stageline_requests_total{pipeline="idle", status="error"}', values: 9+0x15}
    alert_rule_test:
      - {alertname: StagelineRequestsFailing, eval_time: 4m}
      - alertname: StagelineRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: bad}
            exp_annotations: {summary: "bad: 10% of requests fail in a stage."}
      - {alertname: StagelineRequestsDropped, eval_time: 9m}
      - alertname: StagelineRequestsDropped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: bad}
            exp_annotations: {summary: "bad: 20% of requests are rejected or cancelled."}

  - interval: 1m
    input_series:
      - {series: 'stageline_stage_runs_total{pipeline="bad", stage="bad", mode="capture"}', values: 0+30x35}
      - {series: 'stageline_stage_runs_total{pipeline="bad", stage="bad", mode="replay"}', values: 0+70x35}
      - {series: 'stageline_stage_runs_total{pipeline="bad", stage="settles", mode="capture"}', values: 0+30x8 240+0x26}
      - {series: 'stageline_stage_runs_total{pipeline="bad", stage="settles", mode="replay"}', values: 0+70x35}
      - {series: 'stageline_stage_runs_total{pipeline="bad", stage="python", mode="capture"}', values: 0+0x35}
      - {series: 'stageline_stage_runs_total{pipeline="bad", stage="python", mode="eager"}', values: 0+100x35}
    alert_rule_test:
      - {alertname: StagelineKeepsCapturing, eval_time: 8m}
      - alertname: StagelineKeepsCapturing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: bad, stage: bad}
            exp_annotations: {summary: "bad: Stage bad keeps meeting new shapes. Pad inputs to fewer."}
