# Needs KEDA, and a Prometheus that scrapes the pods.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: verirow
spec:
  scaleTargetRef: { name: verirow }
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An empty queue doesn't mean an idle replica, so shrink slowly.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: sum(avg_over_time(vllm:num_requests_waiting[1m]))
        # Waiting sequences for each replica.
        threshold: "8"
