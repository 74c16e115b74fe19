"""Stands for a program in any language: it is recorded through the proxy, and changes a file."""

import json
import os
import urllib.request

with open("notes.txt", "r+") as notes:
    body = json.dumps({"model": "kind", "messages": [{"role": "user", "content": notes.read()}]}).encode()
    answer = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    notes.write(answer["choices"][0]["message"]["content"])
print("edited")
