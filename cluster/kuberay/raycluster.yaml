# A standing cluster of one to four nodes with eight GPUs each. It needs KubeRay 1.6 or later.
#   kubectl create secret generic distgrow-storage --from-env-file=aws.env
#   kubectl apply -f cluster/kuberay/raycluster.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: distgrow
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  authOptions:
    mode: token  # KubeRay puts a random token in the Secret `distgrow`, and gives it to every pod
  headGroupSpec:
    serviceType: ClusterIP  # reach the dashboard with `kubectl port-forward`
    enableIngress: false
    rayStartParams:
      num-cpus: "0"  # the head runs the command, and no worker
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
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 120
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
---
# Workers exchange tensors without a token, so only the cluster's own pods and the operator may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distgrow
spec:
  podSelector:
    matchLabels: {ray.io/cluster: distgrow}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: distgrow}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265, protocol: TCP}
