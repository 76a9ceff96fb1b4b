"""Use a model as a stage of a Ray Data pipeline, and as an application of Ray Serve."""

import socket
from pathlib import Path

import openai
import ray
import ray.serve

import greenroom

Path("serve.yaml").write_text("""
model: writer
served_name: tiny
host: 127.0.0.1
components:
  decoder: {replicas: 1, max_replicas: 2, gpu_share: 0}
""")

with greenroom.load("viewer") as pipe:
    asked = {"detail": "low", "max_tokens": 4}
    pictures = ray.data.read_images("cat.png", include_paths=True)
    answers = greenroom.process(pictures, pipe, prompt="What is this?", **asked)
    [row] = answers.select_columns(["path", "text", "error"]).take_all()
    assert row["path"].endswith("cat.png") and not row["error"]
    assert row["text"] == pipe.generate("What is this?", images=["cat.png"], **asked).text

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    ray.serve.start(http_options={"host": "127.0.0.1", "port": port})
    ray.serve.run(greenroom.build_app("serve.yaml"))
    assert ray.serve.status().applications["default"].deployments.keys() == {"greenroom", "decoder"}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    hello = [{"role": "user", "content": "Hello"}]
    answer = client.chat.completions.create(
        model="tiny", messages=hello, extra_body={"regex": "Hi"}
    )
    assert answer.choices[0].message.content == "Hi"
    ray.serve.shutdown()
