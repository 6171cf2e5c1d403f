# An application with Masterline as a native sidecar (Kubernetes 1.29 or later).
# Set the two images and the sentinels' address, and create the secret:
#   kubectl create secret generic masterline --from-file=redis-password --from-file=sentinel-password
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9479"
    spec:
      initContainers:
        - name: masterline
          image: registry.example.com/masterline:0.1.0
          restartPolicy: Always
          env:
            - { name: MASTERLINE_SENTINEL, value: "redis-sentinel:26379" }
            - { name: MASTERLINE_MASTER, value: mymaster }
            # Probes and scrapes come from outside the pod. Clients stay on loopback.
            - { name: MASTERLINE_ADMIN, value: "0.0.0.0:9479" }
            - { name: MASTERLINE_LOG_FORMAT, value: json }
            - { name: MASTERLINE_REDIS_USERNAME, value: masterline }
            - { name: MASTERLINE_REDIS_PASSWORD_FILE, value: /secrets/redis-password }
            - { name: MASTERLINE_SENTINEL_USERNAME, value: masterline }
            - { name: MASTERLINE_SENTINEL_PASSWORD_FILE, value: /secrets/sentinel-password }
          ports:
            - { name: masterline, containerPort: 9479 }
          # Mounted without subPath, so that a rotated secret reaches the running proxy.
          volumeMounts:
            - { name: masterline, mountPath: /secrets, readOnly: true }
          startupProbe:
            httpGet: { path: /readyz, port: 9479 }
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: 9479 }
          livenessProbe:
            httpGet: { path: /healthz, port: 9479 }
          resources:
            requests: { cpu: 50m, memory: 32Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      containers:
        - name: app
          image: registry.example.com/app:1.0.0
          env:
            - { name: REDIS_URL, value: "redis://127.0.0.1:6479" }
      volumes:
        - name: masterline
          secret: { secretName: masterline }
