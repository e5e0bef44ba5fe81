# One training run, on a cluster that is made for it and removed afterwards. A retry resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distgrow-train
spec:
  entrypoint: >-
    distgrow train s3://my-bucket/data --out s3://my-bucket/runs/first --workers 8:16
    --config /opt/distgrow/jobs/large-catalog.yaml
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  runtimeEnvYAML: |
    env_vars: {PYTHONUNBUFFERED: "1", RAY_JOB_STOP_WAIT_TIME_S: "300"}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: distgrow:gpu  # your registry's name for it
              envFrom:
                - secretRef: {name: distgrow-storage}
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: distgrow:gpu
                envFrom:
                  - secretRef: {name: distgrow-storage}
                resources:
                  requests: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
