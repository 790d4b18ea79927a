# Each alert fires for the series named bad, and not for the one named good.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="verirow", instance="bad"}', values: 0x20 }
      - { series: 'up{job="verirow", instance="good"}', values: 1x18 0 0 }
    alert_rule_test:
      - alertname: VerirowDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, job: verirow, instance: bad }
            exp_annotations: { summary: "bad does not answer" }
  - interval: 1m
    input_series:
      - { series: 'verirow_failed_steps_total{instance="bad"}', values: 0x15 1x5 }
      - { series: 'verirow_failed_steps_total{instance="good"}', values: 0 1x20 }
    alert_rule_test:
      - alertname: VerirowStepsFail
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "Steps of the model fail on bad" }
  - interval: 1m
    input_series:
      - { series: 'verirow_tenant_requests_total{instance="bad", outcome="error"}', values: 0+2x20 }
      - { series: 'verirow_tenant_requests_total{instance="bad", outcome="ok"}', values: 0+98x20 }
      - { series: 'verirow_tenant_requests_total{instance="good", outcome="error"}', values: 0+1x20 }
      - { series: 'verirow_tenant_requests_total{instance="good", outcome="invalid"}', values: 0+200x20 }
    alert_rule_test:
      - alertname: VerirowErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "Over 1% of requests to bad get a server error" }
  - interval: 1m
    input_series:
      - { series: 'verirow_tenant_queue_time_seconds_bucket{tenant="bad", le="20"}', values: 0+80x20 }
      - { series: 'verirow_tenant_queue_time_seconds_bucket{tenant="bad", le="40"}', values: 0+100x20 }
      - { series: 'verirow_tenant_queue_time_seconds_bucket{tenant="bad", le="+Inf"}', values: 0+100x20 }
      - { series: 'verirow_tenant_queue_time_seconds_bucket{tenant="good", le="20"}', values: 0+99x20 }
      - { series: 'verirow_tenant_queue_time_seconds_bucket{tenant="good", le="40"}', values: 0+100x20 }
      - { series: 'verirow_tenant_queue_time_seconds_bucket{tenant="good", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - alertname: VerirowSlowQueue
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, tenant: bad }
            exp_annotations: { summary: "Requests of bad wait over 20 s to start" }
  - interval: 1m
    input_series:
      - { series: 'verirow_tenant_refusals_total{tenant="bad", reason="rate"}', values: 0+10x20 }
      - { series: 'verirow_tenant_refusals_total{tenant="good", reason="queue"}', values: 0+1x20 }
    alert_rule_test:
      - alertname: VerirowRefusals
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, tenant: bad, reason: rate }
            exp_annotations: { summary: "bad keeps reaching its rate limit" }
  - interval: 1m
    input_series:
      - { series: 'vllm:num_preemptions_total{instance="bad"}', values: 0+60x20 }
      - { series: 'vllm:num_preemptions_total{instance="good"}', values: 0+6x20 }
    alert_rule_test:
      - alertname: VerirowPreempts
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "The KV cache of bad is too small for its load" }
  - interval: 1m
    input_series:
      - { series: 'verirow_tenants_file_ok{instance="bad"}', values: 1 0x20 }
      - { series: 'verirow_tenants_file_ok{instance="good"}', values: 0x10 1x10 }
    alert_rule_test:
      - alertname: VerirowBadTenantsFile
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "bad could not reload its tenants, and would not start again" }
  - interval: 1m
    input_series:
      - { series: 'verirow_shared_state_down{instance="bad"}', values: 0 1x20 }
      - { series: 'verirow_shared_state_down{instance="good"}', values: 1x10 0x10 }
    alert_rule_test:
      - alertname: VerirowSharedStateDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "bad can't reach its shared state, and counts limits alone" }
  - interval: 1m
    input_series:
      - { series: 'verirow_replica_behind{instance="bad"}', values: 0 1x20 }
      - { series: 'verirow_replica_behind{instance="good"}', values: 1x10 0x10 }
    alert_rule_test:
      - alertname: VerirowReplicaBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "bad can't follow the updates, and takes no requests" }
