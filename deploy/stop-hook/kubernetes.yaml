# A patch for the Redis StatefulSet: a master hands over to a replica before its pod stops.
# Set the image, and the names of the StatefulSet and its containers. Then:
#   kubectl create secret generic masterline-switchover --from-file=switchover.toml
#   kubectl patch statefulset redis --patch-file kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  template:
    spec:
      # It covers the hook, at most 45 s, and then Redis's own shutdown with its last save.
      terminationGracePeriodSeconds: 120
      initContainers:
        # docker build -f deploy/Dockerfile --target stop-hook
        - name: masterline-hook
          image: registry.example.com/masterline-stop-hook:0.1.0
          command: [cp, /usr/bin/masterline, /masterline-hook/]
          volumeMounts:
            - { name: masterline-hook, mountPath: /masterline-hook }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          env:
            - { name: HOOK_DIR, value: /masterline-hook }
            - { name: MASTERLINE_CONFIG, value: /masterline-switchover/switchover.toml }
            # Any address at which this node answers.
            - { name: REDIS_ADDRESS, value: "127.0.0.1:6379" }
          volumeMounts:
            - { name: masterline-hook, mountPath: /masterline-hook }
            - { name: masterline-switchover, mountPath: /masterline-switchover, readOnly: true }
          lifecycle:
            # The volume outlives a restart of the container.
            postStart:
              exec:
                command:
                  - sh
                  - -c
                  - rm -f "$HOOK_DIR/ended"
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - trap 'touch "$HOOK_DIR/ended"' EXIT; timeout -k 5 40 "$HOOK_DIR/masterline" switchover --from "$REDIS_ADDRESS"
        # A pod's containers stop side by side, so the sentinel has to wait for the hook.
        # Delete this entry if the sentinels have pods of their own.
        - name: sentinel
          env:
            - { name: HOOK_DIR, value: /masterline-hook }
          volumeMounts:
            - { name: masterline-hook, mountPath: /masterline-hook, readOnly: true }
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - timeout 50 sh -c 'until [ -e "$HOOK_DIR/ended" ]; do sleep 0.2; done'
      volumes:
        - name: masterline-hook
          emptyDir: {}
        - name: masterline-switchover
          secret: { secretName: masterline-switchover }
