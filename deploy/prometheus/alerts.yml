groups:
  - name: verirow
    rules:
      - alert: VerirowDown
        expr: up{job="verirow"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer" }
      - alert: VerirowStepsFail
        expr: sum by (instance) (increase(verirow_failed_steps_total[10m])) > 0
        labels: { severity: critical }
        annotations: { summary: "Steps of the model fail on {{ $labels.instance }}" }
      - alert: VerirowErrors
        expr: |
          sum by (instance) (rate(verirow_tenant_requests_total{outcome="error"}[5m]))
            / sum by (instance) (rate(verirow_tenant_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Over 1% of requests to {{ $labels.instance }} get a server error" }
      - alert: VerirowSlowQueue
        expr: histogram_quantile(0.95, sum by (tenant, le) (rate(verirow_tenant_queue_time_seconds_bucket[5m]))) > 20
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Requests of {{ $labels.tenant }} wait over 20 s to start" }
      - alert: VerirowRefusals
        expr: sum by (tenant, reason) (rate(verirow_tenant_refusals_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.tenant }} keeps reaching its {{ $labels.reason }} limit" }
      - alert: VerirowPreempts
        expr: sum by (instance) (rate(vllm:num_preemptions_total[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The KV cache of {{ $labels.instance }} is too small for its load" }
      - alert: VerirowBadTenantsFile
        expr: min by (instance) (verirow_tenants_file_ok) == 0
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} could not reload its tenants, and would not start again" }
      - alert: VerirowSharedStateDown
        expr: max by (instance) (verirow_shared_state_down) > 0
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} can't reach its shared state, and counts limits alone" }
      - alert: VerirowReplicaBehind
        expr: max by (instance) (verirow_replica_behind) > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} can't follow the updates, and takes no requests" }
