# For a cluster with GPUs: serve deploy cluster/serve-gpus.yaml
# It listens on every interface, so it does not start unless each node has a key in GREENROOM_API_KEY.
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: greenroom
    import_path: greenroom:build_app
    args: # the flags of `greenroom serve`
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      host: 0.0.0.0 # as above, which makes a missing key an error
      device: cuda # an error, and not the CPU, where CUDA does not work
      gpus: 4 # to plan for, even if their nodes have yet to join
      components:
        decoder:
          replicas: 2
          max_replicas: 3 # a GPU each
          gpu_share: 1
        vision_encoder:
          replicas: 2 # which share the fourth
          gpu_share: 0.5
