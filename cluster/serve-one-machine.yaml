# For a Ray that runs on this machine: serve deploy cluster/serve-one-machine.yaml
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # a Serve config that names no host listens on every interface
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: greenroom
    import_path: greenroom:build_app
    args: # the flags of `greenroom serve`
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      max_queue: 128
