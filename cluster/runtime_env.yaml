# For nodes whose image has greenroom's dependencies. The job carries greenroom itself.
#
#   python -m greenroom.cluster.shipping build/job
#   ray job submit --runtime-env cluster/runtime_env.yaml -- greenroom batch MODEL INPUT OUTPUT
py_modules: [build/job/greenroom]
env_vars:
  ORT_DISABLE_TELEMETRY: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"
