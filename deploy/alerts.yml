# Prometheus alerts for truetoken, for its `rule_files`. Series have a `model` label only under --config.
groups:
  - name: truetoken
    rules:
      - alert: TruetokenUpstreamDown
        expr: truetoken_upstream_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach its upstream {{ $labels.model }}"

      - alert: TruetokenTurnsFailing
        expr: |
          sum by (model) (rate(truetoken_requests_total{outcome="error"}[10m]))
            / sum by (model) (rate(truetoken_requests_total[10m])) > 0.05
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Over 5% of turns fail. The log's "turn failed" lines have the causes.

      - alert: TruetokenRetriesCostly
        expr: |
          sum by (model) (rate(truetoken_retry_tokens_total{kind="completion"}[30m]))
            / sum by (model) (rate(truetoken_tokens_total{kind="completion"}[30m])) > 0.2
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Retries add over 20% to what is sampled. Run `truetoken probe` on the upstream.

      - alert: TruetokenUpstreamBreaksOff
        expr: sum by (model) (increase(truetoken_resumes_total[15m])) > 10
        labels:
          severity: warning
        annotations:
          summary: The upstream keeps breaking off in the middle of turns. See its log.

      - alert: TruetokenCaptureLosesTurns
        expr: increase(truetoken_capture_dropped_total[15m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} serves turns that it does not record. Its log says why."
