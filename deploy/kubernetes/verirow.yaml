# Needs a Secret named verirow-tenants with the key tenants.toml; see docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: verirow
spec:
  selector:
    matchLabels: { app: verirow }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: verirow }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      # A Service named verirow would otherwise set VERIROW_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop pause, then the shutdown grace, then a margin.
      terminationGracePeriodSeconds: 140
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: verirow
          # Replace it with the image that you built and pushed.
          image: verirow:0.1.0
          env:
            - { name: VERIROW_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct }
            - { name: VERIROW_TENANTS, value: /etc/verirow/tenants.toml }
            - { name: VERIROW_METRICS_PORT, value: "9100" }
            - { name: VERIROW_SHUTDOWN_GRACE, value: "120" }
            - { name: VERIROW_LOG_FORMAT, value: json }
            # Without this Secret, each replica has its own limits and stored responses.
            - name: VERIROW_SHARED_STATE
              valueFrom:
                secretKeyRef: { name: verirow-shared-state, key: url, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: metrics, containerPort: 9100 }
          # The thread count and the KV cache follow these limits.
          resources:
            limits: { cpu: "4", memory: 8Gi }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Lets the pod leave the Service before it starts to refuse requests.
            preStop:
              exec: { command: [sleep, "10"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tenants, mountPath: /etc/verirow, readOnly: true }
      volumes:
        - { name: models, emptyDir: {} }
        - { name: tenants, secret: { secretName: verirow-tenants } }
---
apiVersion: v1
kind: Service
metadata:
  name: verirow
spec:
  selector: { app: verirow }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: verirow
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: verirow }
