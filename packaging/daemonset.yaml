---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: simdtop
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: simdtop
  template:
    metadata:
      labels:
        app.kubernetes.io/name: simdtop
    spec:
      # Without it, only the pod's own processes would have rows.
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: simdtop
          # The image from packaging/Containerfile, in your own registry.
          image: simdtop
          args: [record, --host, $(NODE_NAME), --listen, "0.0.0.0:9753"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: metrics
              containerPort: 9753
          resources:
            requests:
              cpu: 10m
              memory: 48Mi
            limits:
              # The kernel's tables count against it, and grow with the number of CPUs.
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The default profiles refuse perf_event_open, and reading other processes' mappings.
            seccompProfile:
              type: Unconfined
            appArmorProfile:
              type: Unconfined
            capabilities:
              drop: [ALL]
              # Nodes with a Debian or Ubuntu kernel also need SYS_ADMIN, unless perf_event_paranoid is 2.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH]
          volumeMounts:
            - name: history
              mountPath: /var/lib/simdtop
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
      volumes:
        - name: history
          hostPath:
            path: /var/lib/simdtop
            type: DirectoryOrCreate
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
