# For nodes that have only Ray. Each installs the dependencies once. They have no `greenroom` command.
#
#   python -m greenroom.cluster.shipping build/job
#   ray job submit --runtime-env cluster/runtime_env_pip.yaml -- python -m greenroom batch MODEL INPUT OUTPUT
py_modules: [build/job/greenroom]
pip: build/job/requirements.txt # for GPUs, first add the packages of the `cuda` extra to it
env_vars:
  ORT_DISABLE_TELEMETRY: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"
