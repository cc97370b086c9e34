# A batch every 10 minutes, from Prometheus and Loki into a lake on a volume. docs/kubernetes.md says what to edit.
apiVersion: v1
kind: ConfigMap
metadata:
  name: llmortem
data:
  llmortem.toml: |
    lake = "/data/lake"

    [[prometheus]]
    url = "http://prometheus.monitoring:9090"

    [[loki]]
    url = "http://loki.monitoring:3100"
    # The engines' streams are found in every batch. On a large cluster, naming them costs Loki less:
    # selector = '{namespace="llm", container=~"vllm|sglang|modelserver|kserve-container|main"}'

    [retention]
    days = 30
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llmortem-lake
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: llmortem
spec:
  schedule: "*/10 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # The next batch completes the work of one that failed.
      backoffLimit: 0
      activeDeadlineSeconds: 7200
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          # A Service named llmortem would otherwise add variables that begin with LLMORTEM_.
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: llmortem
              image: llmortem:0.2.0
              command: [sh, -c, "llmortem run && llmortem prune"]
              env:
                - name: LLMORTEM_CONFIG
                  value: /etc/llmortem/llmortem.toml
              envFrom:
                - secretRef:
                    name: llmortem
                    optional: true
              resources:
                requests:
                  cpu: "1"
                  memory: 2Gi
                limits:
                  memory: 4Gi
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - { name: settings, mountPath: /etc/llmortem, readOnly: true }
                - { name: lake, mountPath: /data }
                - { name: tmp, mountPath: /tmp }
          volumes:
            - name: settings
              configMap:
                name: llmortem
            - name: lake
              persistentVolumeClaim:
                claimName: llmortem-lake
            - name: tmp
              emptyDir: {}
