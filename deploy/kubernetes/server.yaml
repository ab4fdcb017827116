# One kvtier server on each GPU node. Its namespace must allow hostPath volumes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvtier
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvtier}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # Two servers cannot share a socket or a disk store.
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvtier}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"} # the GPU Operator's label
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90 # longer than --stop-timeout
      securityContext:
        runAsUser: 9400
        runAsGroup: 9400
        # Unconfined allows io_uring, without which the disk store moves one page at a time.
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath for root, and fsGroup does not apply to it.
        - name: own-folders
          image: &image kvtier:latest
          imagePullPolicy: IfNotPresent
          command: [chown, "9400:9400", /run/kvtier, /var/cache/kvtier]
          env: &no-gpu # The image asks for all GPUs, and the server uses none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: &folders
            - {name: socket, mountPath: /run/kvtier}
            - {name: store, mountPath: /var/cache/kvtier}
      containers:
        - name: server
          image: *image
          imagePullPolicy: IfNotPresent
          command: [kvtier, serve]
          args:
            - --socket=/run/kvtier/kvtier.sock
            - --size=256GiB
            - --group=9400
            - --store=file:///var/cache/kvtier?size=2TiB
            - --metrics=0.0.0.0:9400
            - --stop-timeout=60s
          env: *no-gpu
          ports:
            - {name: metrics, containerPort: 9400}
          resources:
            # --size and the index. No CPU limit: engines wait for a throttled server.
            requests: {memory: 264Gi, cpu: "2"}
            limits: {memory: 264Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # Without SYS_NICE, seccomp refuses to spread the memory over the NUMA nodes.
            capabilities: {drop: [ALL], add: [SYS_NICE]}
          volumeMounts: *folders
          startupProbe: # It takes all its memory first.
            httpGet: &health {path: /health, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe: # Patient, since a restart empties the memory.
            httpGet: *health
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
      volumes:
        - name: socket
          hostPath: {path: /run/kvtier, type: DirectoryOrCreate}
        - name: store # Put it on a local SSD.
          hostPath: {path: /var/cache/kvtier, type: DirectoryOrCreate}
