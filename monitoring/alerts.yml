# Prometheus alert rules. Give the jobs that should speculate the label `speculation: expected`.
groups:
  - name: vllm-ascend-spec
    rules:
      - alert: SpeculationNotConfigured
        expr: |
          vllm:num_requests_running{speculation="expected"}
            unless on (job, instance, engine) ascend_spec:max_draft_length
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves without speculation."
          description: Start it with --speculative-config, and check that vllm-ascend-spec is installed.

      - alert: SpeculationSteeredOff
        expr: ascend_spec:ceiling == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The ceiling of {{ $labels.instance }} has been 0 for an hour."
          description: "`vllm-ascend-spec status URL --ceiling restore` turns speculation on again."

      # Steps of requests that opted out, or that were steered off, do not count.
      - alert: SpeculationGainsNothing
        expr: |
          increase(ascend_spec:decode_steps_total[10m])
            - sum without (reason) (
                increase(ascend_spec:undrafted_requests_total{reason=~"opted_out|steered"}[10m])
              ) > 1000
          and increase(vllm:spec_decode_num_accepted_tokens_total[10m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} decodes, but has accepted no draft for 15 minutes."
          description: "`vllm-ascend-spec status URL --window 60` says why its steps have no drafts."

      - alert: SpeculationSlowerThanPlain
        expr: |
          avg_over_time(ascend_spec:estimated_speedup[10m]) < 0.95
          and increase(ascend_spec:decode_steps_total[10m]) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} decodes at {{ $value | printf "%.2f" }} times plain speed.'
          description: Lower its ceiling, or compare methods with `vllm-ascend-spec bench`.

      # Of each step's first draft, since the share of all drafts also moves with the length.
      - alert: SpeculationAcceptanceFalling
        expr: |
          (
            increase(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[15m])
              / ignoring (position) (increase(vllm:spec_decode_num_drafts_total[15m]) > 1000)
          ) < 0.7 * (
            increase(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[6h] offset 30m)
              / ignoring (position) increase(vllm:spec_decode_num_drafts_total[6h] offset 30m)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} accepts {{ $value | humanizePercentage }} of first drafts, far below its last hours."
          description: The traffic, the model or the drafter has changed.
