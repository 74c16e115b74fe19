"""The tools that every program offers its model. Neither they nor the programs know of tine."""

import json
import os
import urllib.request


def _fetch(path, body=None):
    with urllib.request.urlopen(os.environ["STAGE"] + path, body and json.dumps(body).encode()) as response:
        return response.read().decode()


def find_order(order: str) -> str:
    """Look an order up."""
    return _fetch(f"/orders/{order}")


def read_policy(topic: str) -> str:
    """Read the shop's policy on a topic."""
    return _fetch(f"/policies/{topic}")


def pay_back(order: str, cents: int) -> str:
    """Refund an order."""
    return _fetch("/payments", {"order": order, "cents": cents, "currency": "EUR"})


TOOLS = [find_order, read_policy, pay_back]
