# For `promtool test rules`. Each alert has a server that sets it off, and some that must not.
rule_files: [../../../monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a server that should speculate was started without the settings
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{instance="off", speculation="expected"}', values: 0x10}
      - {series: 'vllm:num_requests_running{instance="on", speculation="expected"}', values: 0x10}
      - {series: 'vllm:num_requests_running{instance="plain by choice"}', values: 0x10}
      - {series: 'ascend_spec:max_draft_length{instance="on", method="ngram"}', values: 4x10}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="SpeculationNotConfigured", instance="off"}', value: 1}]

  - name: a ceiling is left at 0
    interval: 1m
    input_series:
      - {series: 'ascend_spec:ceiling{instance="forgotten"}', values: 0x70}
      - {series: 'ascend_spec:ceiling{instance="just now"}', values: 4x40 0x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{alertname="SpeculationSteeredOff", instance="forgotten"}', value: 1}]

  - name: no draft is accepted
    interval: 1m
    input_series:
      - {series: 'ascend_spec:decode_steps_total{instance="useless"}', values: 0+500x30}
      - {series: 'ascend_spec:undrafted_requests_total{instance="useless", reason="opted_out"}', values: 0x30}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{instance="useless"}', values: 0x30}
      - {series: 'ascend_spec:decode_steps_total{instance="opted out"}', values: 0+500x30}
      - {series: 'ascend_spec:undrafted_requests_total{instance="opted out", reason="opted_out"}', values: 0+500x30}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{instance="opted out"}', values: 0x30}
      - {series: 'ascend_spec:decode_steps_total{instance="well"}', values: 0+500x30}
      - {series: 'ascend_spec:undrafted_requests_total{instance="well", reason="opted_out"}', values: 0x30}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{instance="well"}', values: 0+9x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="SpeculationGainsNothing", instance="useless"}', value: 1}]

  - name: it is slower than plain decoding
    interval: 1m
    input_series:
      - {series: 'ascend_spec:estimated_speedup{instance="slow"}', values: 0.8x30}
      - {series: 'ascend_spec:decode_steps_total{instance="slow"}', values: 0+500x30}
      - {series: 'ascend_spec:estimated_speedup{instance="idle"}', values: 0.8x30}
      - {series: 'ascend_spec:decode_steps_total{instance="idle"}', values: 9x30}
      - {series: 'ascend_spec:estimated_speedup{instance="probing"}', values: 0.98x30}
      - {series: 'ascend_spec:decode_steps_total{instance="probing"}', values: 0+500x30}
    alert_rule_test:
      - alertname: SpeculationSlowerThanPlain
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: slow, severity: warning}
            exp_annotations:
              summary: slow decodes at 0.80 times plain speed.
              description: Lower its ceiling, or compare methods with `vllm-ascend-spec bench`.

  - name: acceptance halves
    interval: 1m
    input_series:
      - {series: 'vllm:spec_decode_num_drafts_total{instance="falling"}', values: 0+1000x460}
      - series: 'vllm:spec_decode_num_accepted_tokens_per_pos_total{instance="falling", position="0"}'
        values: 0+800x420 336400+400x39
      - {series: 'vllm:spec_decode_num_drafts_total{instance="always low"}', values: 0+1000x460}
      - series: 'vllm:spec_decode_num_accepted_tokens_per_pos_total{instance="always low", position="0"}'
        values: 0+300x460
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 450m
        exp_samples: [{labels: '{alertname="SpeculationAcceptanceFalling", instance="falling"}', value: 1}]
