"""Workers that speak HTTP over bare sockets, a wait, and a database."""

import multiprocessing
import os
import socket
import sqlite3
import time
from urllib.parse import urlsplit


def fetch(n):
    stage = urlsplit(os.environ["STAGE"])
    with socket.create_connection((stage.hostname, stage.port)) as connection:
        connection.sendall(
            b"GET /items/%d HTTP/1.1\r\nhost: %b\r\nconnection: close\r\n\r\n" % (n, stage.netloc.encode())
        )
        return connection.makefile("rb").read().partition(b"\r\n\r\n")[2].decode()


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        items = pool.map(fetch, range(3))
    time.sleep(0.2)
    with sqlite3.connect("items.db") as database:
        database.execute("create table items (body)")
        database.executemany("insert into items values (?)", zip(items))
        print(database.execute("select * from items").fetchall())
