# One batch on a cluster of its own. Needs KubeRay 1.6 or later.
# Set the image (see ../Dockerfile) and the command, and give the pods access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: greenroom-batch
spec:
  entrypoint: >-
    greenroom batch HuggingFaceTB/SmolVLM-256M-Instruct
    s3://my-bucket/scans s3://my-bucket/answers.parquet
    --prompt "What is in this picture?" --max-tokens 256 --device cuda
  backoffLimit: 2 # a retry gets a new cluster, and does only the rows that are missing
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: greenroom:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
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
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
