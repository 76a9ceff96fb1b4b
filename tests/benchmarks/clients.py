"""LangChain, litellm and lm-evaluation-harness against one server with two models.

They need an environment of their own:

    pip install langchain-openai langchain-anthropic litellm "lm_eval[api]" transformers
    greenroom serve HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolVLM-256M-Instruct
    python tests/benchmarks/clients.py http://127.0.0.1:8000
"""

import argparse
import base64
import json
import os
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
}

CHAT, VISION = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
CAT = Path(__file__).parents[2] / "docs/pictures/cat.png"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = {"role": "user", "content": "How warm is it in Paris?"}
RESULT = "It is 23 degrees in Paris."
# Without this, so small a model only repeats its call.
REQUEST = {"role": "user", "content": "Now tell me the temperature in one plain sentence."}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}


def picture_question():
    url = f"data:image/png;base64,{base64.b64encode(CAT.read_bytes()).decode()}"
    text = {"type": "text", "text": "Which animal is this?"}
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}


def expect(word, text):
    assert word.lower() in text.lower(), f"no {word!r} in {text!r}"
    return text


def langchain(url, protocol):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    def model(name):
        shared = {"model": name, "api_key": "none", "max_tokens": 60, "max_retries": 0}
        if protocol == "messages":
            return ChatAnthropic(base_url=url, **shared)
        return ChatOpenAI(base_url=f"{url}/v1", use_responses_api=protocol == "responses", **shared)

    first, *rest = model(CHAT).bind_tools(TOOLS, tool_choice="weather").stream([QUESTION])
    said = sum(rest, first)
    [call] = said.tool_calls
    result = {"role": "tool", "tool_call_id": call["id"], "content": RESULT}
    return [
        expect("Paris", call["args"]["city"]),
        expect("23", model(CHAT).invoke([QUESTION, said, result, REQUEST]).text),
        expect("cat", model(VISION).invoke([picture_question()]).text),
    ]


def litellm(url, protocol):
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    prefix, base = {
        "chat": ("hosted_vllm", f"{url}/v1"),
        "responses": ("openai/responses", f"{url}/v1"),
        "messages": ("anthropic", url),
    }[protocol]

    def ask(name, messages, **more):
        shared = {"api_base": base, "api_key": "none", "max_tokens": 60}
        return litellm.completion(f"{prefix}/{name}", messages, **shared, **more)

    forced = {"type": "function", "function": {"name": "weather"}}
    chunks = list(ask(CHAT, [QUESTION], tools=TOOLS, tool_choice=forced, stream=True))
    said = litellm.stream_chunk_builder(chunks).choices[0].message
    [call] = said.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = ask(
        CHAT, [QUESTION, said.model_dump(), result, REQUEST], tools=TOOLS, tool_choice="none"
    )
    return [
        expect("Paris", json.loads(call.function.arguments)["city"]),
        expect("23", answer.choices[0].message.content),
        expect("cat", ask(VISION, [picture_question()]).choices[0].message.content),
    ]


def harness(url):
    """One task scores choices, by `echo` with logprobs, and one generates."""
    import lm_eval

    with tempfile.TemporaryDirectory() as folder:
        rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]
        (data := Path(folder, "rows.json")).write_text(json.dumps(rows))
        shared = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
            "test_split": "test",
            "doc_to_text": "The capital of {{country}} is",
            "doc_to_target": "city",
        }
        scored = {"output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values())}
        written = {
            "output_type": "generate_until",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8},
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
        }
        model = {"model": CHAT, "tokenizer": CHAT, "tokenizer_backend": "huggingface"}
        results = lm_eval.simple_evaluate(
            "local-completions",
            model | {"base_url": f"{url}/v1/completions", "batch_size": 4},
            [shared | scored | {"task": "scored"}, shared | written | {"task": "written"}],
            bootstrap_iters=0,
        )["results"]
    scores = {
        "scored": results["scored"]["acc,none"],
        "written": results["written"]["exact_match,none"],
    }
    assert min(scores.values()) > 0.5, scores
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--only", default="", help="Run the checks whose names have this text.")
    given = parser.parse_args()
    checks = {
        f"{client.__name__}, {protocol}": partial(client, protocol=protocol)
        for client in (langchain, litellm)
        for protocol in ("chat", "responses", "messages")
    }
    failures = 0
    for name, check in (checks | {"lm-evaluation-harness": harness}).items():
        try:
            if given.only in name:
                print(f"{name}: {check(given.url)}", flush=True)
        except Exception:
            failures += 1
            print(f"{name} FAILED: {traceback.format_exc(limit=-3)}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
