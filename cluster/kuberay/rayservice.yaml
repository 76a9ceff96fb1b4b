# The OpenAI API on two GPU nodes. Needs KubeRay 1.6 or later. Set the image (see ../Dockerfile).
# First: kubectl create secret generic greenroom --from-literal=GREENROOM_API_KEY=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: greenroom
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0}
    logging_config: {enable_access_log: false}
    applications:
      - name: greenroom
        import_path: greenroom:build_app
        args:
          model: HuggingFaceTB/SmolVLM-256M-Instruct
          device: cuda
          gpus: 2
          decoders: 2
          host: 0.0.0.0 # as above, which makes a missing key an error
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: greenroom:0.1.0
              envFrom: [{secretRef: {name: greenroom}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: greenroom:0.1.0
                envFrom: [{secretRef: {name: greenroom}}]
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
