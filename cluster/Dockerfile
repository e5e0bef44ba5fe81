# Build from the repository's root:  docker build -f cluster/Dockerfile -t distgrow:gpu .
#
# Every CUDA library comes from a pinned wheel: CUDA 13.0 for torch and Triton, and 12.9 for faiss-gpu.
# They have different file names and live side by side. The host needs an NVIDIA driver of 580 or later.
FROM python:3.12-slim-bookworm

# Triton builds its launchers with gcc. KubeRay's probes use wget, and `ray up` uses SSH and rsync.
# Debian replaces a package's version with each security fix, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY cluster/requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir --no-deps -r /tmp/requirements.txt

WORKDIR /opt/distgrow
COPY pyproject.toml README.md LICENSE ./
COPY distgrow distgrow
COPY benchmarks benchmarks
COPY jobs jobs
# Without its dependencies, or faiss-cpu would overwrite faiss-gpu.
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 1000 ray

USER 1000
WORKDIR /home/ray
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled
CMD ["distgrow", "--help"]
