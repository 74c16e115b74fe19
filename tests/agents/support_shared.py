"""What the three support services share: settings read at import, a cached token and a cached look-up."""

import functools
import os
import time

import openai
import requests

STAGE, SIGNING_KEY = os.environ["STAGE"], os.environ["SIGNING_SECRET"]
client = openai.OpenAI()
with open("prompt.txt") as file:
    PROMPT = file.read() + requests.get(f"{STAGE}/policy").json()["nonce"]
_token = {"expires": 0}


def token():
    if time.time() > _token["expires"]:
        granted = requests.post(f"{STAGE}/oauth/token", {"grant_type": "client_credentials"}).json()
        _token.update(value=granted["access_token"], expires=time.time() + 3600)
    return _token["value"]


@functools.cache
def profile(user):
    return requests.get(f"{STAGE}/customers/{user}", headers={"authorization": f"Bearer {token()}"}).json()["nonce"]


def words(user, history):
    requests.get(f"{STAGE}/orders", headers={"authorization": f"Bearer {token()}"})
    system = {"role": "system", "content": f"{PROMPT} Customer {profile(user)}. It is {time.time()}."}
    for chunk in client.chat.completions.create(model="kind", messages=[system, *history], stream=True):
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content
