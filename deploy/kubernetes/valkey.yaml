# The replicas' shared state. Needs a Secret named verirow-shared-state with the keys password and url; see docs/deploy.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: verirow-valkey
spec:
  serviceName: verirow-valkey
  selector:
    matchLabels: { app: verirow-valkey }
  template:
    metadata:
      labels: { app: verirow-valkey }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: valkey
          image: docker.io/valkey/valkey:9
          args: [valkey-server, --appendonly, "yes", --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: verirow-shared-state, key: password }
          ports:
            - { name: valkey, containerPort: 6379 }
          # Each tenant's stored responses can take up to 256 MiB.
          resources:
            limits: { cpu: "1", memory: 2Gi }
          readinessProbe:
            tcpSocket: { port: valkey }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 8Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: verirow-valkey
spec:
  selector: { app: verirow-valkey }
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }
