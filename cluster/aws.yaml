# A head and up to four spot nodes with four GPUs each, on AWS.
#   RAY_AUTH_MODE=token ray get-auth-token --generate
#   ray up cluster/aws.yaml
#   ray dashboard cluster/aws.yaml    # an SSH tunnel to 127.0.0.1:8265; only port 22 is open
cluster_name: distgrow
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: distgrow:gpu  # your registry's name for it
  container_name: distgrow
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the command, and no worker
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: ami-00000000000000000  # an Ubuntu image with Docker and an NVIDIA driver of 580 or later
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: ami-00000000000000000
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: distgrow-storage}  # a profile that may use your bucket
      BlockDeviceMappings: *disk

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

cluster_synced_files: []
setup_commands: []
head_setup_commands: []  # the image has boto3, which the autoscaler needs

head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address="$RAY_HEAD_IP:6379"
