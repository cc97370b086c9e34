# vLLM with the recorder in front of it. Copy the sidecar, its volume and the Service's port into your own Deployment.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llmortem-recordings
spec:
  # Every replica writes here, and the batch reads.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  selector:
    app: chat
  ports:
    - { name: http, port: 8000, targetPort: recorder }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  selector:
    matchLabels:
      app: chat
  template:
    metadata:
      labels:
        app: chat
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # `restartPolicy: Always` makes it a sidecar, which starts before vLLM and stops after it.
        - name: recorder
          restartPolicy: Always
          image: llmortem:0.2.0
          # Prometheus scrapes vLLM already, so the recorder does not.
          args:
            - record
            - http://127.0.0.1:8000
            - --host=0.0.0.0
            - --port=8001
            - --output=/recordings/$(POD_NAME)
            - --scrape-interval=0
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          ports:
            - { name: recorder, containerPort: 8001 }
          # Every HTTP path leads to vLLM, so only the port shows the recorder's own health.
          readinessProbe:
            tcpSocket:
              port: recorder
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: recordings, mountPath: /recordings }
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args: [org/model, --port, "8000", --enable-log-requests]
          env:
            # The image has no account with this number, so it has no home or name either.
            - { name: HOME, value: /cache }
            - { name: USER, value: vllm }
          ports:
            - { name: vllm, containerPort: 8000 }
          readinessProbe:
            httpGet:
              path: /health
              port: vllm
          resources:
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: recordings
          persistentVolumeClaim:
            claimName: llmortem-recordings
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir:
            medium: Memory
