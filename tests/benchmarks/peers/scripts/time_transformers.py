"""transformers' seconds for an answer about a photo: THREADS DTYPE PHOTO QUESTION TOKENS."""

import sys
import time

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

FOLDER = "SmolVLM-256M-Instruct"

threads, dtype, photo, question, tokens = sys.argv[1:]
torch.set_num_threads(int(threads))
model = AutoModelForImageTextToText.from_pretrained(FOLDER, dtype=getattr(torch, dtype))
processor = AutoProcessor.from_pretrained(FOLDER)
turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
text = processor.apply_chat_template([turn], add_generation_prompt=True)


def answer(count, **settings):
    inputs = processor(text=text, images=[Image.open(photo)], return_tensors="pt", **settings)
    model.generate(
        **inputs.to(model.dtype), min_new_tokens=count, max_new_tokens=count, do_sample=False
    )


answer(2, do_image_splitting=False)
start = time.perf_counter()
answer(int(tokens))
print(time.perf_counter() - start)
