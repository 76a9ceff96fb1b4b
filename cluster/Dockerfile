# An image for every node of a GPU cluster. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t greenroom:0.1.0 .
#
# CUDA's libraries come as wheels. The host supplies a driver for CUDA 13, through NVIDIA's
# container toolkit. A job that carries greenroom must come from the same minor version of Python.
ARG PYTHON=3.11

FROM python:${PYTHON} AS build
COPY . /source
RUN python -m venv /opt/greenroom && /opt/greenroom/bin/pip install --no-cache-dir '/source[cuda]'
# The kernels are optional to pip, but not to us.
RUN /opt/greenroom/bin/python -c \
    "from greenroom.kernels.cpu.library import best_library; assert best_library()"

FROM python:${PYTHON}-slim
# KubeRay's probes may call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray
COPY --from=build /opt/greenroom /opt/greenroom
# A login shell resets PATH.
RUN echo 'PATH=/opt/greenroom/bin:$PATH' > /etc/profile.d/greenroom.sh
ENV PATH=/opt/greenroom/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    ORT_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0
USER 1000
WORKDIR /home/ray
# Stock Ray asks three clouds' metadata addresses which cloud this is, unless it finds this file.
RUN echo '{}' > ray_bootstrap_config.yaml
