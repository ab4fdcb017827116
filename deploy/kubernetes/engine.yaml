# vLLM replicas that use the server of their node. An engine of your own needs the commented parts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"} # as the server's
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        supplementalGroups: [9400] # may connect
      initContainers:
        # vLLM does not start without the server, though it goes on if that ends later.
        - name: await-server
          image: &image kvtier:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "until kvtier status --socket=/run/kvtier/kvtier.sock; do sleep 1; done"]
          volumeMounts:
            - &socket {name: socket, mountPath: /run/kvtier, readOnly: true}
      containers:
        - name: vllm
          image: *image
          imagePullPolicy: IfNotPresent
          args:
            - Qwen/Qwen3-8B
            - --kv-transfer-config # turns kvtier on
            - >-
              {"kv_connector": "KvtierConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"server": "/run/kvtier/kvtier.sock"}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - *socket
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: socket # the folder, since each server makes a new socket
          hostPath: {path: /run/kvtier, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
