"""Pays, and is killed before it can say so if a file named `../crash` exists."""

import os
import urllib.request

print(urllib.request.urlopen(os.environ["STAGE"] + "/payments", b'{"to": "jo@example.com"}').read().decode())
if os.path.exists("../crash"):
    os.kill(os.getpid(), 9)
print(urllib.request.urlopen(os.environ["STAGE"] + "/receipts/1").read().decode())
