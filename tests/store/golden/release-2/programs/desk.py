"""A service's handler. Its second call finds the price that the first one fetched."""

import os
import urllib.request
from functools import cache

import tine


@cache
def price():
    return urllib.request.urlopen(os.environ["STAGE"] + "/prices/1").read().decode()


@tine.entry(app="desk")
def handle(order):
    tine.identify(session="s1", user="ann", plan="pro")
    return price(), urllib.request.urlopen(os.environ["STAGE"] + "/payments", order.encode()).read().decode()


if __name__ == "__main__":
    handle("first"), handle("second")
