"""The files that cannot be run here, against their linters and schemas."""

import os
import shutil
import subprocess
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.util import validate_config

ROOT = Path(__file__).parents[1]
CLUSTER = ROOT / "cluster"
MANIFESTS = [
    each for path in sorted(CLUSTER.glob("kuberay/*.yaml")) for each in yaml.safe_load_all(path.read_text())
]
OF_KUBERAY = pytest.mark.parametrize(
    "manifest",
    [each for each in MANIFESTS if each["apiVersion"] == "ray.io/v1"],
    ids=lambda each: each["kind"],
)
PINS = dict(line.split("==") for line in (CLUSTER / "requirements.txt").read_text().split())


def check(program, *arguments):
    if not shutil.which(program) and not os.environ.get("CI"):
        pytest.skip(f"needs {program}")
    done = subprocess.run([program, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_dockerfile_passes_hadolint():
    check("hadolint", "cluster/Dockerfile")


def test_the_scripts_pass_shellcheck():
    check("shellcheck", *CLUSTER.glob("*.sh"), *ROOT.glob(".ci/*"))


@pytest.mark.skipif(not os.environ.get("CI"), reason="asks the package index")
def test_the_images_pins_resolve_and_are_all_that_the_project_needs():
    target = "--python-version=3.12", "--python-platform=x86_64-manylinux_2_28", "--no-emit-package=faiss-cpu"
    inputs = "pyproject.toml", "cluster/requirements.in", "--constraints=cluster/requirements.txt"
    flags = "--no-annotate", "--no-header", "--system-certs", "--no-python-downloads"
    resolved = check("uv", "pip", "compile", *inputs, *target, *flags)
    assert dict(line.split("==") for line in resolved.split()) == PINS and "faiss-gpu" in PINS


@OF_KUBERAY
def test_a_clusters_pods_are_valid_and_it_is_closed_to_the_world(manifest):
    spec = manifest["spec"].get("rayClusterSpec", manifest["spec"])
    for group in (head := spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "metadata": {"name": "x"},
            "template": group["template"],
        }
        kubernetes_validate.validate(pod, "1.34", strict=True)
    assert spec["authOptions"] == {"mode": "token"} and spec["rayVersion"] == PINS["ray"]
    assert (head["serviceType"], head["enableIngress"]) == ("ClusterIP", False)


def test_the_network_policy_is_valid():
    (policy,) = (each for each in MANIFESTS if each["kind"] == "NetworkPolicy")
    kubernetes_validate.validate(policy, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(policy | {"spec": {"podSelectors": {}}}, "1.34", strict=True)


@OF_KUBERAY
@pytest.mark.skipif(
    not os.environ.get("KUBERAY_CRDS"), reason="needs KubeRay's ray-operator/config/crd/bases"
)
def test_a_manifest_follows_kuberays_crd(manifest):
    crd = yaml.safe_load(
        Path(os.environ["KUBERAY_CRDS"], f"ray.io_{manifest['kind'].lower()}s.yaml").read_text()
    )
    (version,) = (each for each in crd["spec"]["versions"] if each["name"] == "v1")
    jsonschema.validate(manifest, version["schema"]["openAPIV3Schema"])


def test_the_aws_cluster_follows_rays_schema_and_keeps_its_dashboard_on_loopback():
    config = yaml.safe_load((CLUSTER / "aws.yaml").read_text())
    validate_config(config)
    head, worker = config["head_start_ray_commands"][-1], config["worker_start_ray_commands"][-1]
    assert "--dashboard-host=127.0.0.1" in head and all(
        "RAY_AUTH_MODE=token" in each for each in (head, worker)
    )
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"max_workers": "four"})
